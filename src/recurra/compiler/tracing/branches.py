"""Joins the paths through a step's `if`s into one list of operations.

An operation that two paths share runs once, on operands that `where` chooses. Any other has *conditions*:
where they fail it runs on harmless numbers, passes no gradient on and writes nothing.
"""

import difflib
import functools
import itertools
import operator
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra.compiler import torch_private
from recurra.compiler.errors import CompileError
from recurra.compiler.tracing import assumptions
from recurra.compiler.tracing.recorder import Recorder, harmless
from recurra.compiler.tracing.script import Line, Slot, decoded, slots_in, tensors_of


class Operation(NamedTuple):
    line: Line
    conditions: tuple[tuple[Slot, bool], ...] = ()

    def renamed(self, names: Mapping[int, int]) -> "Operation":
        def rename(value: Any) -> Any:
            return decoded(value, {slot: Slot(names.get(slot, slot)) for slot in slots_in(value)})

        line = self.line
        kwargs = {key: rename(value) for key, value in line.kwargs.items()}
        outs = [names.get(slot, slot) for slot in line.outs]
        return Operation(
            line._replace(args=rename(line.args), kwargs=kwargs, outs=outs), rename(self.conditions)
        )

    @property
    def operands(self) -> list[int]:
        return slots_in((self.line.args, self.line.kwargs, self.conditions))


class Fork(NamedTuple):
    """A branch on a tensor."""

    position: int  # the operations before it
    condition: Slot
    place: str


class Path(NamedTuple):
    """One way through a step, or several that have been joined. A slot is the id of a trial's object."""

    operations: list[Operation]
    outputs: list[int]
    forks: list[Fork]


class Literal:
    """Makes what `torch.tensor` made."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __repr__(self) -> str:
        return repr((self.tensor.tolist(), self.tensor.dtype))

    def __call__(self) -> Tensor:
        return torch.ops.aten.lift_fresh.default(torch_private.unseen_copy(self.tensor))


class Joiner:
    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}  # by slot
        self.varying: set[int] = set()
        self._new_slots = itertools.count(-1, -1)

    def assumed(self, path: Path, depth: int, is_true: bool) -> Path:
        """The path, with a check that its fork goes this way."""
        (position, condition, place), slot = (
            path.forks[depth],
            self._slot_like(path.forks[depth].condition.number),
        )
        check = [
            _operation(assumptions.is_so, (condition, is_true), [slot], place),
            _operation(assumptions.assume, (Slot(slot),), [], place),
        ]
        return path._replace(operations=[*path.operations[:position], *check, *path.operations[position:]])

    def joined(self, yes: Path, no: Path, depth: int) -> Path:
        """Of two paths that part at this fork."""
        position, condition, place = yes.forks[depth]
        before = yes.operations[:position], no.operations[: no.forks[depth].position]
        if len({tuple(repr(each.line.function) for each in own) for own in before}) > 1:
            raise CompileError("a step that does something else each time that it runs", place=place)
        names = {
            theirs: ours
            for first, second in zip(*before, strict=True)
            for ours, theirs in zip(first.line.outs, second.line.outs, strict=True)
        }
        operations, own = before[0], set[int]()  # `own`: the slots that only one path has

        def add_alone(operation: Operation, is_true: bool) -> None:
            line = operation.line
            if line.facts and line.facts.changes_shape and line.args[0].number not in own:
                raise CompileError(f"an in-place {line.facts.name} in a branch on a tensor", place=line.place)
            own.update(slot for slot in line.outs if slot not in operation.operands)
            operations.append(Operation(line, ((condition, is_true), *operation.conditions)))

        def chosen(ours: int, theirs: int) -> int:
            if ours == theirs:
                return ours
            if self._form(ours) != self._form(theirs):
                raise CompileError("a branch on a tensor whose sides differ in shape or type", place=place)
            slot = self._slot_like(ours)
            operations.append(_operation(choose, (condition, Slot(ours), Slot(theirs)), [slot], place))
            return slot

        for first, second in self._aligned(yes.operations[position:], no.operations[position:]):
            renamed = second and second.renamed(names)
            if first and second and renamed and self._can_share(first, renamed):
                pairs = dict(zip(first.operands, renamed.operands, strict=True))
                shared = first.renamed({ours: chosen(ours, theirs) for ours, theirs in pairs.items()})
                operations.append(shared)
                names.update(zip(second.line.outs, first.line.outs, strict=True))
                continue
            for operation, is_true in (first, True), (renamed, False):
                if operation:
                    add_alone(operation, is_true)
        pairs_out = zip(yes.outputs, no.outputs, strict=True)
        choose_once = functools.cache(chosen)
        outputs = [choose_once(ours, names.get(theirs, theirs)) for ours, theirs in pairs_out]
        return Path(operations, outputs, yes.forks[:depth])

    def _aligned(
        self, ours: list[Operation], theirs: list[Operation]
    ) -> list[tuple[Operation | None, Operation | None]]:
        """Each list in its order. Any alignment is right, and a good one saves work."""
        first, second = (list(map(self._signature, operations)) for operations in (ours, theirs))
        pairs: list[tuple[Operation | None, Operation | None]] = []
        for kind, a, a_end, b, b_end in difflib.SequenceMatcher(None, first, second, False).get_opcodes():
            if kind == "equal":
                pairs += zip(ours[a:a_end], theirs[b:b_end], strict=True)
            else:
                pairs += [
                    *((each, None) for each in ours[a:a_end]),
                    *((None, each) for each in theirs[b:b_end]),
                ]
        return pairs

    def _signature(self, operation: Operation) -> str:
        line, forms = operation.line, {slot: self._form(slot) for slot in operation.operands}
        arguments = decoded((line.args, list(line.kwargs.items()), operation.conditions), forms)
        return repr((line.function, arguments, line.with_grad, line.place, line.expected, len(line.outs)))

    def _can_share(self, first: Operation, second: Operation) -> bool:
        """A choice is a new tensor, so it cannot be viewed or written to, and a chosen weight is slow."""
        pairs = set(zip(first.operands, second.operands, strict=True))
        differing = {slot for pair in pairs if pair[0] != pair[1] for slot in pair}
        line = first.line
        if len(pairs) > len(set(first.operands)) or (differing and line.facts and line.facts.is_view):
            return False
        if _targets(line) != _targets(second.line):
            return False
        is_check = line.function is assumptions.is_so  # a choice would hide how its condition was made
        return (
            differing <= self.varying
            and differing.isdisjoint(_targets(line))
            and not (is_check and differing)
        )

    def _form(self, slot: int) -> Any:
        value = self.objects[slot]
        return repr((value.shape, value.dtype, value.device)) if isinstance(value, Tensor) else slot

    def _slot_like(self, other: int) -> int:
        self.objects[slot := next(self._new_slots)] = self.objects[other]
        self.varying.add(slot)
        return slot


class Program(NamedTuple):
    """All the paths of a step, as a pure function."""

    operations: list[Operation]
    outputs: list[int]
    varying: frozenset[int]
    sources: list[int]
    arguments: list[int]

    @property
    def has_branches(self) -> bool:
        return any(each.conditions or each.line.function is choose for each in self.operations)

    def step(
        self, sources: Sequence[Any], arguments: Sequence[Tensor], recorder: Recorder | None = None
    ) -> list[Tensor]:
        """Unless it is being recorded, Python chooses, and autograd sees only the path that was taken."""
        values = dict(zip(self.sources, sources, strict=False))  # a Function may have read more
        values.update(zip(self.arguments, arguments, strict=True))
        for line, conditions in self.operations:
            if recorder:
                recorder.origin = (line.place, line.caller) if line.place else None
            elif line.function in (assumptions.is_so, assumptions.assume):
                values.update(dict.fromkeys(line.outs))
                continue
            with torch.set_grad_enabled(line.with_grad and torch.is_grad_enabled()):
                result = self._result(line, conditions, values, recorder)
            values.update(zip(line.outs, tensors_of(result), strict=True))
        return [values[slot] for slot in self.outputs]

    def _result(
        self,
        line: Line,
        conditions: Sequence[tuple[Slot, bool]],
        values: dict[int, Any],
        recorder: Recorder | None,
    ) -> Any:
        if line.function is choose:
            condition, yes, no = decoded(line.args, values)
            return choose(condition, yes, no, recorder) if recorder else (yes if condition else no).clone()
        if line.function is assumptions.is_so and recorder:
            condition, is_true = decoded(line.args, values)
            return assumptions.is_so(condition, is_true, recorder.origin_of)
        is_harmless = line.facts and line.facts.is_view
        if not conditions or is_harmless or not (line.varies or line.writes):
            return _called(line, values)
        holds = functools.reduce(
            operator.and_,
            (values[slot.number] if is_true else ~values[slot.number] for slot, is_true in conditions),
        )
        if not recorder and holds:
            return _called(line, values)
        targets, fails = _targets(line), ~holds
        changing = [s for s in slots_in((line.args, line.kwargs)) if s in self.varying or s in targets]
        with torch.set_grad_enabled(bool(recorder) and torch.is_grad_enabled()):
            copies = {
                s: values[s].masked_fill(fails, harmless(line.facts.name if line.facts else "", values[s]))
                for s in dict.fromkeys(changing)
            }
            result = _called(line, ChainMap(copies, values))
        if recorder:
            for slot in targets:
                values[slot].copy_(choose(holds, copies[slot], values[slot], recorder))
        return [
            values[s] if s in targets else out for s, out in zip(line.outs, tensors_of(result), strict=True)
        ]


def choose(condition: Tensor, yes: Tensor, no: Tensor, recorder: Recorder) -> Tensor:
    result = torch.where(condition, yes, no)
    with torch_private.without_function_modes():
        recorder.choices.add(result.grad_fn)
    return result


def call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The watcher follows this, and so sees an `autograd.Function` applied."""
    return function(*args, **kwargs)


def _called(line: Line, values: Mapping[int, Any]) -> Any:
    args, kwargs = decoded(line.args, values), {key: decoded(arg, values) for key, arg in line.kwargs.items()}
    return line.function(*args, **kwargs) if line.place else call(line.function, args, kwargs)


def _operation(function: Callable[..., Any], args: tuple[Any, ...], outs: list[int], place: str) -> Operation:
    return Operation(Line(function, args, {}, outs, True, True, False, None, place=place or "?"))


def _targets(line: Line) -> list[int]:
    written = line.facts.writes if line.facts else ()
    return slots_in([line.args[at] if at < len(line.args) else line.kwargs.get(name) for at, name in written])
