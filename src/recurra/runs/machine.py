"""The software and hardware in use, for `recurra info` and for reports."""

import os
import platform
import struct
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import torch
from llvmlite import binding as llvm

import recurra

UNKNOWN = "unknown"
_FIRST_CORE = Path("/sys/devices/system/cpu/cpu0")


def describe() -> dict[str, str]:
    """A field that this system cannot tell is "unknown", and the others still stand."""
    fields: dict[str, Callable[[], object]] = {
        "recurra": lambda: recurra.__version__,
        "python": lambda: f"{platform.python_version()} ({platform.python_implementation()})",
        "python build": lambda: f"{', '.join(platform.python_build())}; {platform.python_compiler()}",
        "torch": lambda: torch.__version__,
        "llvmlite": lambda: version("llvmlite"),
        "system": platform.platform,
        "host": platform.node,
        "architecture": lambda: f"{platform.machine()}, {8 * struct.calcsize('P')} bits",
        "cpu": lambda: _cpu_info().get("model name") or platform.processor(),
        "cpu model": lambda: "{vendor_id}, family {cpu family}, model {model}".format_map(_cpu_info()),
        "cpu target": lambda: f"{llvm.get_host_cpu_name()} ({torch.backends.cpu.get_cpu_capability()})",
        "cpu clock": _clock,
        "L2 cache": lambda: (_FIRST_CORE / "cache/index2/size").read_text().strip().replace("K", " KiB"),
        "cores": os.cpu_count,
        "threads": torch.get_num_threads,
        "memory": lambda: f"{os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') / 2**30:.1f} GiB",
        "gpus": _gpus,
        "backend": lambda: os.environ.get("RECURRA_BACKEND") or "auto",
    }
    return {name: _ask(field) for name, field in fields.items()}


def _ask(field: Callable[[], object]) -> str:
    try:
        return str(field() or UNKNOWN)
    except Exception:
        return UNKNOWN


def _cpu_info() -> dict[str, str]:
    """Linux's facts about the first core."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().partition("\n\n")[0].splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def _clock() -> str:
    limit = _FIRST_CORE / "cpufreq/cpuinfo_max_freq"
    clocks = [f"{float(now):.0f} MHz"] if (now := _cpu_info().get("cpu MHz")) else []
    clocks += [f"up to {int(limit.read_text()) / 1000:.0f} MHz"] if limit.exists() else []
    return ", ".join(clocks)


def _gpus() -> str:
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    counted = [f"{names.count(name)} × {name}" for name in dict.fromkeys(names)]
    return f"{', '.join(counted)} (CUDA {torch.version.cuda})" if names else "0"
