"""Makes torch's recurrent layers and packed sequences traceable with a free length."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from recurra.compiler.problem import select_rows
from recurra.nn import GRU, LSTM, RNN, accelerate


def copy_for_inference(model: nn.Module) -> nn.Module:
    # deepcopy refuses a tensor with a history, such as the weight that pruning or weight norm computes.
    attributes = (value for module in model.modules() for value in vars(module).values())
    computed = {id(v): v.detach() for v in attributes if isinstance(v, Tensor) and not v.is_leaf}
    return _unshared(copy.deepcopy(model, computed).cpu().eval().requires_grad_(False))


def _unshared(model: nn.Module) -> nn.Module:
    """torch cannot trace a scan in a model that holds one module under two names. Weights stay shared."""
    tensors, seen = {id(each): each for each in (*model.parameters(), *model.buffers())}, set()
    for path, _ in list(model.named_modules(remove_duplicate=False)):
        if (module := model.get_submodule(path)) in seen:
            model.set_submodule(path, copy.deepcopy(module, dict(tensors)))
        seen.add(module)
    return model


def as_scans(model: nn.Module) -> nn.Module:
    """`accelerate`, and for users' subclasses too: their `super().forward` then reaches the drop-in."""
    for module in model.modules():
        kind = parametrize.type_before_parametrizations(module)
        for theirs, ours in (nn.RNN, RNN), (nn.GRU, GRU), (nn.LSTM, LSTM):
            if kind is not theirs and isinstance(module, theirs) and not isinstance(module, ours):
                module.__class__ = type(kind.__name__, (type(module), ours), {})
    return accelerate(model)


class KeptPadded(TorchFunctionMode):
    """A `PackedSequence` keeps its data as [T, B, ...], longest row first, which the drop-ins understand."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        replacement = _REPLACEMENTS.get(getattr(func, "__name__", ""), func)
        return replacement(*args, **(kwargs or {}))


def _pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    data = padded.transpose(0, 1) if batch_first else padded
    longest: Any = lengths.max().item()
    torch._check(longest >= 1)
    torch._check(longest <= data.shape[0])
    return data, (torch.arange(longest)[:, None] < lengths).sum(1)


def _pad(data: Tensor, sizes: Tensor, batch_first: bool, value: float, total: int) -> tuple[Tensor, Tensor]:
    lengths = (torch.arange(data.shape[1]) < sizes[:, None]).sum(0)
    clock = torch.arange(total)
    steps = data.index_select(0, clock.clamp(max=data.shape[0] - 1))
    padded = select_rows(clock[:, None] < lengths, steps, data.new_full((), value))
    return padded.transpose(0, 1) if batch_first else padded, lengths


_REPLACEMENTS: dict[str, Callable[..., Any]] = {"_pack_padded_sequence": _pack, "_pad_packed_sequence": _pad}
