"""Logs the operations of a step that differ from one time step to the next.

A tensor *varies* if it depends on the state, the input or a random draw. It is known by its storage and
strides, so views need no log and in-place writes are plain writes. Every other tensor is *captured*:
the recording has already computed it, with its autograd history, and the kernels take it as an argument.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra.compiler import torch_private
from recurra.compiler.errors import CompileError, users_line
from recurra.compiler.torch_private import Operator, storage_of

aten = torch.ops.aten


class Ref(NamedTuple):
    """A varying tensor: a strided view of a numbered storage."""

    storage: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype


class Captured(NamedTuple):
    """A tensor that is the same at every step. Given ones count from 0 up, derived ones from -1 down."""

    number: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    fill: float | None  # its one value, where that is known


class Call(NamedTuple):
    operator: Operator | None  # None: a captured tensor's storage starts to vary
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    outs: tuple[Any, ...]


class Traits(NamedTuple):
    name: str  # without the underscore of an in-place form
    is_composite: bool
    is_view: bool
    is_random: bool
    writes: list[tuple[int, str]]


_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_FILLS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty"), lambda *_: 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_: 1),
    **dict.fromkeys(("scalar_tensor", "full", "full_like", "new_full"), lambda *args: args[-1]),
}


@functools.cache
def traits(operator: Operator) -> Traits:
    name = torch_private.operator_name(operator)
    is_view = operator.is_view or name in _UNDECLARED_VIEWS or torch.Tag.inplace_view in operator.tags
    return Traits(
        name.strip("_") if name.endswith("__") else name.removesuffix("_"),
        torch_private.is_composite(operator),
        is_view,
        torch.Tag.nondeterministic_seeded in operator.tags,
        [] if is_view else torch_private.written_arguments(operator),
    )


def tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


class Recorder(torch_private.DispatchMode):
    def __init__(self, device: torch.device, *, derive: bool, locate: bool) -> None:
        super().__init__()
        self.device = device
        self.derive = derive  # log how captured tensors are made, so that they can be made again
        self.locate = locate
        self.calls: list[Call] = []
        self.places: list[str] = []
        self.arguments: list[Any] = []  # the live tensors of each call; holding them keeps addresses unique
        self.autograd_marks: list[Any] = []  # what decides the backward, beyond the calls
        self.ran_without_grad = False
        self.given: list[Tensor] = []
        self.derivations: list[Call] = []
        self.roots: dict[int, Tensor] = {}  # tensors from outside the step
        self.made: dict[int, Tensor] = {}  # captured tensors that the step computed
        self.owners: dict[int, Tensor] = {}  # their storages, which the step may write to
        self.storages: dict[int, int] = {}
        self._read_only: set[int] = set()
        self._numbers: dict[int, int] = {}
        self._derived = 0
        self._fills: dict[int, float] = {}
        self._held: list[Tensor] = []
        self._generator: tuple[Tensor, Tensor | None] | None = None

    def vary(self, tensor: Tensor) -> Ref:
        """Declares an argument of the step."""
        self.storages[storage_of(tensor)] = len(self.storages)
        self._read_only.add(storage_of(tensor))
        self._held.append(tensor)
        return self.encode(tensor)

    def varies(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self.storages

    def encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            storage = self.storages.get(storage_of(value))
            if storage is None:
                self.owners.pop(storage_of(value), None)  # the kernel reads it later, so it must not change
                return self._capture(value)
            return Ref(storage, value.shape, value.stride(), value.storage_offset(), value.dtype)  # type: ignore[arg-type]
        return tuple(map(self.encode, value)) if isinstance(value, list | tuple) else value

    def restore_generator(self) -> None:
        if self._generator is not None:
            torch.set_rng_state(self._generator[0])
            if self._generator[1] is not None:
                torch.cuda.set_rng_state(self._generator[1], self.device)

    def __torch_dispatch__(self, operator: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        facts = traits(operator)
        if facts.is_composite:  # in inference mode these arrive whole
            with self:
                return torch_private.run_composite(operator, args, kwargs)
        operands = list(tensors_in((*args, *kwargs.values())))
        varying = facts.is_random
        for tensor in operands:
            if tensor.layout is not torch.strided or (types and types != (Tensor,)):
                raise CompileError(
                    f"{facts.name} on a sparse tensor or a tensor subclass", place=users_line()
                )
            if storage_of(tensor) in self.storages:
                varying = True
            elif id(tensor) not in self.made:
                self.roots[id(tensor)] = tensor
        for at, name in facts.writes:
            for target in tensors_in([args[at] if at < len(args) else kwargs.get(name)]):
                self._allow_write(target, facts.name, varying)
        if not varying:
            return self._run_once(operator, facts, args, kwargs, operands)
        if facts.is_random:
            self._save_generator(kwargs)
        self.ran_without_grad |= not torch.is_grad_enabled()
        self.autograd_marks.append((operator, *[tensor.requires_grad for tensor in operands]))
        if facts.is_view:
            return operator(*args, **kwargs)
        encoded = self.encode(args), self.encode(tuple(kwargs.items()))
        result = operator(*args, **kwargs)
        outs = result if isinstance(result, tuple | list) else (result,)
        for out in outs:
            if isinstance(out, Tensor):
                self.storages.setdefault(storage_of(out), len(self.storages))
            elif out is not None:
                raise reads_a_value()
        self.log(Call(operator, *encoded, self.encode(outs)), (args, kwargs, outs))
        return result

    def log(self, call: Call, arguments: Any) -> None:
        self.calls.append(call)
        self.arguments.append(arguments)
        self.places.append(users_line() if self.locate else "")

    def _run_once(
        self, operator: Operator, facts: Traits, args: Any, kwargs: Any, operands: list[Tensor]
    ) -> Any:
        result = operator(*args, **kwargs)
        outs = list(tensors_in([result]))
        shared = [storage_of(tensor) for tensor in operands]
        for out in outs:
            self.made[id(out)] = out
            if storage_of(out) not in shared or facts.name == "lift_fresh":
                self.owners[storage_of(out)] = out
                if facts.name in _FILLS:
                    self._fills[storage_of(out)] = _FILLS[facts.name](*args)
        if self.derive:
            encoded = self._capture_all(args), self._capture_all(tuple(kwargs.items()))
            for out in outs:
                if id(out) not in self._numbers:
                    self._derived -= 1
                    self._numbers[id(out)] = self._derived
            self.derivations.append(Call(operator, *encoded, tuple(self._numbers[id(out)] for out in outs)))
        return result

    def _capture(self, tensor: Tensor) -> Captured:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.given)
            self.given.append(tensor)
        fill = None if tensor.requires_grad else self._fills.get(storage_of(tensor))
        return Captured(self._numbers[id(tensor)], tensor.shape, tensor.stride(), tensor.dtype, fill)

    def _capture_all(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._capture(value)
        return tuple(map(self._capture_all, value)) if isinstance(value, list | tuple) else value

    def _allow_write(self, target: Tensor, name: str, varying: bool) -> None:
        storage = storage_of(target)
        if storage in self._read_only or (storage not in self.storages and storage not in self.owners):
            raise writes_in_place(name)
        if storage in self.storages:
            return
        if varying:
            owner = self.owners[storage]
            if owner.requires_grad:
                raise writes_in_place(name)
            before = self._run_once(aten.clone.default, traits(aten.clone.default), (owner,), {}, [owner]) \
                if self.derive else owner.clone()  # fmt: skip
            base = self._capture(before)._replace(fill=self._fills.get(storage))
            self.storages[storage] = len(self.storages)
            self.log(Call(None, (base,), (), (self.encode(owner),)), None)
        self._fills.pop(storage, None)

    def _save_generator(self, kwargs: dict[str, Any]) -> None:
        if kwargs.get("generator") is not None:
            raise CompileError("a draw from its own generator", "Use torch.manual_seed.", users_line())
        if self._generator is None:
            on_device = torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None
            self._generator = torch.get_rng_state(), on_device


def reads_a_value() -> CompileError:
    return CompileError(
        "a Python `if`, `.item()` or other use of a tensor's value in Python",
        "Use torch.where, and give torch.distributions validate_args=False.",
        users_line(),
    )


def writes_in_place(name: str) -> CompileError:
    return CompileError(
        f"an in-place {name} into the state, the input or a captured tensor",
        "Make a new tensor, as in `h = h + x`, and carry whatever changes in the state.",
        users_line(),
    )


def needed_derivations(derivations: Sequence[Call], wanted: set[int], known: set[int]) -> list[Call]:
    """The calls that make `wanted` out of `known`, in order."""
    needed, kept = wanted - known, []
    for call in reversed(derivations):
        assert call.operator is not None
        if needed.intersection(call.outs) or (
            traits(call.operator).writes and needed and not known & {*call.outs}
        ):
            kept.append(call)
            needed |= {captured.number for captured in _captured_in((call.args, call.kwargs))} - known
    return kept[::-1]


def replay(derivations: Sequence[Call], values: dict[int, Tensor]) -> None:
    def decode(value: Any) -> Any:
        if type(value) is tuple:
            return list(map(decode, value))
        return values[value.number] if isinstance(value, Captured) else value

    for operator, args, kwargs, outs in derivations:
        assert operator is not None
        result = operator(*decode(args), **dict(decode(kwargs)))
        values.update(zip(outs, tensors_in([result]), strict=True))


def _captured_in(value: Any) -> Iterator[Captured]:
    if isinstance(value, Captured):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _captured_in(item)
