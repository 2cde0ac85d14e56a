"""torch's RNN, GRU and LSTM, run as compiled scans on the CPU."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence

from recurra.compiler import exporting, scan_known
from recurra.compiler.backend import is_proven
from recurra.nn.cells.gru import gru_update
from recurra.nn.cells.lstm import lstm_update

Model = TypeVar("Model", bound=nn.Module)
Members = tuple[Tensor, ...]  # (h,) or (h, c)
Weights = tuple[Any, ...]  # w_ih, w_hh, b_ih, b_hh, w_hr; None where the layer has none


def _elman_step(
    nonlinearity: Callable[[Tensor], Tensor], weights: Weights, state: Members, x: Tensor
) -> tuple[Members, Tensor]:
    w_ih, w_hh, b_ih, b_hh, _ = weights
    h = nonlinearity(F.linear(x, w_ih, b_ih) + F.linear(state[0], w_hh, b_hh))
    return (h,), h


def _gru_step(weights: Weights, state: Members, x: Tensor) -> tuple[Members, Tensor]:
    w_ih, w_hh, b_ih, b_hh, _ = weights
    h = gru_update(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state[0])
    return (h,), h


def _lstm_step(weights: Weights, state: Members, x: Tensor) -> tuple[Members, Tensor]:
    w_ih, w_hh, b_ih, b_hh, w_hr = weights
    output_gate, c = lstm_update(F.linear(x, w_ih, b_ih) + F.linear(state[0], w_hh, b_hh), state[1])
    h = output_gate * torch.tanh(c)
    if w_hr is not None:
        h = F.linear(h, w_hr)
    return (h, c), h


STEPS: dict[str, Callable[..., tuple[Members, Tensor]]] = {
    "RNN_TANH": partial(_elman_step, torch.tanh),
    "RNN_RELU": partial(_elman_step, torch.relu),
    "GRU": _gru_step,
    "LSTM": _lstm_step,
}


class _Scanned(nn.RNNBase):
    """Replaces `forward` alone and holds no state, so a torch layer can become one in place.

    A call that the scan does not serve goes to torch: on a GPU that is cuDNN, in an export of fixed sizes
    it is torch's own operator, and for wrong arguments it is torch's own error.
    """

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        packed = isinstance(input, PackedSequence)
        data = input.data if packed else input
        if packed and data.ndim == 3 and exporting.is_diverted():
            return self._run_kept_padded(input, hx)
        if not self._is_scanned(data, packed):
            return super().forward(input, hx)
        weights = self._current_weights()
        if not self._accepts(data, (2,) if packed else (2, 3), weights[0][0]):
            return super().forward(input, hx)
        if packed:
            batch = [int(input.batch_sizes[0])]
        else:
            batch = [data.shape[0 if self.batch_first else 1]] if data.ndim == 3 else []
        first = self._first_state(hx, batch, weights[0][0])
        if first is None:
            return super().forward(input, hx)

        output: Any
        if packed:
            output, final = self._run_packed(weights, input, first)
        elif not batch:
            output, final = self._run(weights, data[:, None], [member[:, None] for member in first])
            output, final = output[:, 0], [member[:, 0] for member in final]
        elif self.batch_first:
            output, final = self._run(weights, data.transpose(0, 1), first)
            output = output.transpose(0, 1)
        else:
            output, final = self._run(weights, data, first)
        return output, tuple(final) if self.mode == "LSTM" else final[0]

    def _is_scanned(self, data: Tensor, packed: bool) -> bool:
        if torch.compiler.is_exporting() and not exporting.is_diverted():
            # torch's own operator would fix a free length at the example's.
            return not packed and any(isinstance(size, torch.SymInt) for size in data.shape)
        return (data.is_cpu or self._beats_cudnn(data)) and not torch.jit.is_tracing()

    def _beats_cudnn(self, data: Tensor) -> bool:
        """Only where that was measured: training in float32, at widths that cuDNN takes step by step."""
        if not data.is_cuda or data.ndim != 3 or data.dtype != torch.float32 or torch.compiler.is_compiling():
            return False
        steps, rows = data.shape[1::-1] if self.batch_first else data.shape[:2]
        is_measured = self.mode in ("GRU", "LSTM") and not self.proj_size and 192 <= self.hidden_size <= 512
        return (
            is_measured
            and steps >= 100
            and rows <= (256 if self.hidden_size <= 256 else 64)
            and self.training
            and torch.is_grad_enabled()
            and not torch.is_autocast_enabled("cuda")
            and not torch.cuda.is_current_stream_capturing()
            and is_proven(data.device)
        )

    def _current_weights(self) -> list[Weights]:
        """Read at every call, since wrappers replace and reparametrise weights between calls."""
        return [
            (*own[:2], *(own[2:4] if self.bias else (None, None)), own[-1] if self.proj_size else None)
            for own in self.all_weights
        ]

    def _accepts(self, data: Tensor, ranks: tuple[int, ...], weight: Tensor) -> bool:
        return (
            data.ndim in ranks
            and data.shape[-1] == self.input_size
            and data.numel() > 0
            and weight.dtype in (torch.float32, torch.float64)
            and _is_usable_with(weight, data)
        )

    def _first_state(self, hx: Any, batch: list[int], weight: Tensor) -> list[Tensor] | None:
        """The members of `hx`, each `[layers * directions, *batch, width]`; None if they do not fit."""
        widths = [self.proj_size or self.hidden_size] + [self.hidden_size] * (self.mode == "LSTM")
        shapes = [(self.num_layers * (1 + bool(self.bidirectional)), *batch, width) for width in widths]
        if hx is None:
            return [weight.new_zeros(shape) for shape in shapes]
        members = list(hx) if self.mode == "LSTM" else [hx]
        if [getattr(member, "shape", None) for member in members] != shapes:
            return None
        if not all(_is_usable_with(weight, member) for member in members):
            return None
        return [member.to(weight.dtype) for member in members]

    def _run(
        self, weights: list[Weights], xs: Tensor, first: Sequence[Tensor], lengths: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        inits = zip(*(member.unbind() for member in first), strict=True)
        scans = zip(weights, inits, strict=True)
        signature, step = (__name__, self.mode, self.bias, self.proj_size), STEPS[self.mode]
        finals = []
        for layer in range(self.num_layers):
            if layer and self.dropout:
                xs = F.dropout(xs, self.dropout, self.training)
            outputs = []
            for reverse in (False, True) if self.bidirectional else (False,):
                final, ys = scan_known(signature, step, *next(scans), xs, lengths=lengths, reverse=reverse)
                finals.append(final)
                outputs.append(ys)
            xs = torch.cat(outputs, dim=-1) if self.bidirectional else outputs[0]
        return xs, [torch.stack(member) for member in zip(*finals, strict=True)]

    def _run_packed(
        self, weights: list[Weights], input: PackedSequence, first: Sequence[Tensor]
    ) -> tuple[PackedSequence, list[Tensor]]:
        data, batch_sizes, sorted_indices, unsorted_indices = input
        running = torch.arange(int(batch_sizes[0])) < batch_sizes[:, None]  # [T, B], longest row first
        places = running.flatten().nonzero()[:, 0]
        xs = data.new_zeros(running.numel(), self.input_size).index_copy(0, places, data)
        if sorted_indices is not None:
            first = [member.index_select(1, sorted_indices) for member in first]
        ys, final = self._run(weights, xs.view(*running.shape, -1), first, running.sum(0))
        if unsorted_indices is not None:
            final = [member.index_select(1, unsorted_indices) for member in final]
        output = ys.flatten(0, 1).index_select(0, places)
        return PackedSequence(output, batch_sizes, sorted_indices, unsorted_indices), final

    def _run_kept_padded(self, input: PackedSequence, hx: Any) -> tuple[PackedSequence, Any]:
        """`recurra.export` leaves packed data as [T, B, I]: packing would fix every size."""
        xs, batch_sizes, sorted_indices, unsorted_indices = input
        weights = self._current_weights()
        hx = None if hx is None else self.permute_hidden(hx, sorted_indices)
        first = self._first_state(hx, [xs.shape[1]], weights[0][0])
        assert first is not None, "torch's own layer has taken this state"
        ys, final = self._run(weights, xs, first, (torch.arange(xs.shape[1]) < batch_sizes[:, None]).sum(0))
        state: Any = tuple(final) if self.mode == "LSTM" else final[0]
        return input._replace(data=ys), self.permute_hidden(state, unsorted_indices)

    def __prepare_scriptable__(self) -> nn.RNNBase:
        """`torch.jit.script` gets torch's own layer, with the same parameters."""
        plain = copy.copy(self)
        plain.__class__ = next(theirs for theirs, ours in _DROP_INS.items() if isinstance(self, ours))
        return plain


def _is_usable_with(weight: Tensor, tensor: Tensor) -> bool:
    lowered = torch.is_autocast_enabled("cpu") and tensor.dtype == torch.get_autocast_dtype("cpu")
    return tensor.device == weight.device and (tensor.dtype == weight.dtype or lowered)


class RNN(_Scanned, nn.RNN):  # type: ignore[misc]
    """`torch.nn.RNN`, with the same arguments, parameters and results."""


class GRU(_Scanned, nn.GRU):  # type: ignore[misc]
    """`torch.nn.GRU`, with the same arguments, parameters and results."""


class LSTM(_Scanned, nn.LSTM):  # type: ignore[misc]
    """`torch.nn.LSTM`, with the same arguments, parameters and results."""


_DROP_INS: dict[Any, Any] = {nn.RNN: RNN, nn.GRU: GRU, nn.LSTM: LSTM}


def accelerate(model: Model) -> Model:
    """Turn every `torch.nn.RNN`, `GRU` and `LSTM` in `model` into its drop-in, in place, and return `model`.

    Each layer stays the same object, so its parameters, hooks and optimisers carry on.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not a {type(model).__name__}.")
    for name, module in model.named_modules():
        kind = parametrize.type_before_parametrizations(module)
        if issubclass(kind, _Scanned) or not any(issubclass(kind, base) for base in _DROP_INS):
            continue
        if kind not in _DROP_INS:
            base = next(base.__name__ for base in _DROP_INS if isinstance(module, base))
            warnings.warn(
                f"{name or 'The model'} is left as it is: {kind.__name__} is a subclass of torch.nn.{base}. "
                f"Derive it from recurra.nn.{base} instead.",
                stacklevel=2,
            )
        elif parametrize.is_parametrized(module):  # torch keeps its computed weights on a class of its own
            module.__class__ = type(type(module).__name__, (_DROP_INS[kind],), dict(vars(type(module))))
        else:
            module.__class__ = _DROP_INS[kind]
    return model
