"""Where a run computes, and how its batches get there."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from recurra.errors import InputError

CPU = torch.device("cpu")


def choose(name: str, processes: int = 1) -> torch.device:
    """The device that `train.device` names. "auto" is the current GPU, or under torchrun a process's own."""
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return CPU
    index = name.partition(":")[2]
    if processes > 1:
        local = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device() if count else 0))
        if index or local >= count:
            raise InputError(
                f"each process needs a GPU of its own, and torch sees {count}. "
                "Set train.device=auto with no more processes than GPUs, or train.device=cpu."
            )
        torch.cuda.set_device(local)
    if int(index or 0) >= count:
        raise InputError(f"train.device is {name}, but torch sees {count} GPU(s). Set train.device=auto.")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


@contextmanager
def repeatable() -> Iterator[None]:
    """cuDNN's default convolutions add their gradients in no fixed order, so a resumed run would drift."""
    cudnn = torch.backends.cudnn
    before, cudnn.deterministic = cudnn.deterministic, True
    try:
        yield
    finally:
        cudnn.deterministic = before


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in (*model.parameters(), *model.buffers())), CPU)


def map_tensors(change: Callable[[Tensor], Tensor], nested: Any) -> Any:
    if isinstance(nested, Tensor):
        return change(nested)
    if isinstance(nested, dict):
        return {key: map_tensors(change, member) for key, member in nested.items()}
    if isinstance(nested, tuple | list):
        members = (map_tensors(change, member) for member in nested)
        return getattr(nested, "_make", type(nested))(members)
    return nested


def send(batch: Any, device: torch.device) -> Any:
    """Copies on a stream of its own, so the batch travels while the GPU still works on earlier steps."""
    if device.type != "cuda":
        return batch
    working, copying = torch.cuda.current_stream(device), _copying_stream(device)

    def copy(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            return tensor
        sent = tensor.pin_memory().to(device, non_blocking=True)
        sent.record_stream(working)
        return sent

    with torch.cuda.stream(copying):
        batch = map_tensors(copy, batch)
    working.wait_stream(copying)
    return batch


@functools.cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
