"""The software and hardware in use, for `recurra info` and for reports."""

import os
import platform
from importlib.metadata import version

import torch
from llvmlite import binding as llvm

import recurra


def describe() -> dict[str, str]:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return {
        "recurra": recurra.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "llvmlite": version("llvmlite"),
        "system": platform.platform(),
        "cpu": f"{llvm.get_host_cpu_name()} ({torch.backends.cpu.get_cpu_capability()})",
        "cores": str(os.cpu_count()),
        "threads": str(torch.get_num_threads()),
        "gpus": ", ".join(gpus) or "none",
        "backend": os.environ.get("RECURRA_BACKEND") or "auto",
    }
