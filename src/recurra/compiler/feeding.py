"""Turns a call's captured tensors into the arrays that one kernel reads."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from recurra.compiler.graph import Name
from recurra.compiler.lowering.lower import Lowered
from recurra.compiler.program import Program
from recurra.compiler.tracing.recorder import Call, needed_derivations, replay, traits


class Feeder:
    def __init__(
        self,
        program: Program,
        lowered: Lowered,
        derivations: Sequence[Call],
        constants: Mapping[int, Tensor],
        given: Sequence[Tensor],
        device: torch.device,
    ) -> None:
        names = [buffer.name for buffer in program.inputs]
        self._device, self._constants = device, constants
        self._scalars = {name: lowered.scalars[name].to(device) for name in names if name in lowered.scalars}
        self._sources = {name: lowered.captured[name] for name in names if name in lowered.captured}
        wanted = {number for number, _ in self._sources.values()}
        self._derivations = needed_derivations(derivations, wanted, {*range(len(given)), *constants})

        # Most arrays are a given tensor's own memory, perhaps transposed, and need no work at all.
        self._strides = [tensor.stride() for tensor in given]
        self._same_memory: list[tuple[Name, int]] | None = []
        for name, array in self._arranged(given).items():
            base = _viewed(self._sources[name][0], self._derivations)
            if not 0 <= base < len(given) or _memory(array) != _memory(given[base]):
                self._same_memory = None
                break
            self._same_memory.append((name, base))

    def __call__(self, given: Sequence[Tensor]) -> dict[Name, Tensor]:
        if self._same_memory is None or list(map(Tensor.stride, given)) != self._strides:
            return self._arranged(given) | self._scalars
        return {name: given[number] for name, number in self._same_memory} | self._scalars

    @torch.no_grad()
    def _arranged(self, given: Sequence[Tensor]) -> dict[Name, Tensor]:
        values = {**self._constants, **dict(enumerate(given))}
        replay(self._derivations, values)
        sources = self._sources.items()
        return {name: layout.arrange(values[number]).to(self._device) for name, (number, layout) in sources}


def _viewed(number: int, derivations: Sequence[Call]) -> int:
    """The tensor that this one is a view of, or itself."""
    for operator, args, _, outs in reversed(derivations):
        if number in outs and operator and traits(operator).is_view:
            number = args[0].number
    return number


def _memory(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.numel(), tensor.dtype, tensor.device
