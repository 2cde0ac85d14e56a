"""A quick way to see that a step does exactly what it did before.

Recording runs real operations and builds an autograd graph. A rehearsal runs the step's Python on stand-ins
instead, and looks each torch call up in the scripts of earlier recordings. Only calls on captured tensors
really run. At the first call that no script has, the rehearsal is abandoned and the step is recorded.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recurra.compiler import torch_private
from recurra.compiler.graph import HALF_TYPES
from recurra.compiler.problem import Problem, Result
from recurra.compiler.tracing.plain_forms import READERS
from recurra.compiler.tracing.recorder import Call, Captured, Recorder, counts_up, replay, tensors_in, traits
from recurra.compiler.tracing.surroundings import Surroundings

MAX_SCRIPTS = 32
_VALUES = frozenset(
    {
        bool,
        int,
        float,
        str,
        type(None),
        type(...),
        torch.dtype,
        torch.device,
        torch.layout,
        torch.memory_format,
    }
)
_SEQUENCES = frozenset({tuple, list, torch.Size})


class _OffScript(BaseException):
    """Not an Exception, which the step might catch."""


@dataclass
class _Cue:
    """One call of a script, and the calls that have followed it."""

    is_real: bool = False
    derivations: list[Call] = field(default_factory=list)  # what the call makes of captured tensors
    constants: dict[int, Tensor] = field(default_factory=dict)
    result: Any = None  # with stand-ins for new tensors
    following: dict[Hashable, Any] = field(default_factory=dict)


_DEAD_END = _Cue()


class _Same(NamedTuple):
    """In a result: a tensor that the step holds already."""

    number: int


class _Ending(NamedTuple):
    plan: Any
    given: list[int]
    forms: list[Hashable]


class Rehearsed(NamedTuple):
    plan: Any
    given: list[Tensor]
    roots: list[Tensor]
    surroundings: Surroundings


class _Describer(TorchFunctionMode):
    """Numbers the tensors that a step handles, in the order in which it first does."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        self.tensors = dict(enumerate(arguments))
        self.numbers = {id(tensor): number for number, tensor in self.tensors.items()}
        self.captured: list[Tensor] = []
        self.origins: dict[int, tuple[int, int]] = {}  # which real call made a tensor, as which result
        self._results: list[list[Tensor]] = []

    def add_real_result(self, result: Any) -> None:
        """A kernel may build in what `torch.ones` made, so no other tensor of that form can stand for it."""
        self._results.append(tensors_in([result]))
        for at, tensor in enumerate(self._results[-1]):
            if id(tensor) not in self.numbers:
                self.origins[id(tensor)] = len(self._results), at

    def add(self, tensor: Tensor) -> None:
        self.numbers[id(tensor)] = number = len(self.numbers)
        self.tensors[number] = tensor

    def describe(self, value: Any) -> Hashable:
        kind: type = type(value)
        number = self.numbers.get(id(value))
        if number is not None:
            return number
        if kind in _VALUES:
            return kind, value
        if kind in _SEQUENCES:
            return kind, *map(self.describe, value)
        if kind is slice:
            return kind, *map(self.describe, (value.start, value.stop, value.step))
        if kind not in (Tensor, torch.nn.Parameter) or not torch_private.has_plain_memory(value):
            raise _OffScript
        self.add(value)
        self.captured.append(value)
        return _form(value), self.origins.get(id(value))

    def describe_call(self, function: Any, args: Any, kwargs: Any) -> Hashable:
        named = (*kwargs, *map(self.describe, kwargs.values())) if kwargs else ()
        modes = torch.is_grad_enabled(), torch_private.is_autocasting() and _autocast_settings()
        return function, modes, named, *map(self.describe, args)

    def describe_ending(self, result: Result) -> Hashable:
        return result.y_structure, *map(self.describe, result.state + result.ys)


class Scripts:
    """What a step has been seen to do with arguments of one form."""

    def __init__(self, arguments: int) -> None:
        self._start = _Cue()
        self._stand_ins = [_stand_in() for _ in range(arguments)]
        self.room = MAX_SCRIPTS  # a step that keeps changing is not worth following

    def rehearse(self, problem: Problem) -> Rehearsed | None:
        if not self._start.following:
            return None
        surroundings, states = Surroundings(problem.step), len(problem.init)
        if surroundings.advances_an_iterator:
            return None
        hooks, actor = torch_private.hooks_registered(), _Actor(self._start, self._stand_ins)
        try:
            with torch_private.keeping_saved_tensors(), actor:
                result = problem.advance(self._stand_ins[:states], self._stand_ins[states:])
            plan, numbers, forms = actor.follow(actor.cue, actor.describe_ending(result))
            given = [actor.tensors[number] for number in numbers]
            is_same = list(map(_form, given)) == forms and hooks == torch_private.hooks_registered()
            if is_same and not surroundings.changes():
                return Rehearsed(plan, given, actor.roots, surroundings)
        except (_OffScript, Exception):  # the recording will raise whatever the step itself gets wrong
            pass
        surroundings.restore()
        return None

    def learn(self, writer: "ScriptWriter", plan: Any) -> None:
        self.room -= 1
        if writer.lines is None:
            return
        cue = self._start
        for key, following in writer.lines:
            cue = cue.following.setdefault(key, following)
        cue.following[writer.ending] = _Ending(plan, writer.given, writer.forms)


class _Actor(_Describer):
    def __init__(self, start: _Cue, arguments: Sequence[Tensor]) -> None:
        super().__init__(arguments)
        self.cue = start
        self._nodes = torch_private.next_sequence_number()

    @property
    def roots(self) -> list[Tensor]:
        return [tensor for tensor in self.captured if tensor.requires_grad and id(tensor) not in self.origins]

    @torch_private.hidden_from_dynamo
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        last, self.cue = self.cue, _DEAD_END  # a bare `except` in the step must not lead back to the script
        cue = self.follow(last, self.describe_call(function, args, kwargs))
        if cue.is_real:
            result = function(*args, **kwargs or {})
            self.add_real_result(result)
        else:
            if cue.derivations:
                self.tensors |= cue.constants
                replay(cue.derivations, self.tensors)
            result = self._perform(cue.result)
        self.cue, self._nodes = cue, torch_private.next_sequence_number()
        return result

    def follow(self, cue: _Cue, key: Hashable) -> Any:
        found = cue.following.get(key)
        if found is None or self._nodes != torch_private.next_sequence_number():  # as by a user's Function
            raise _OffScript
        return found

    def _perform(self, result: Any) -> Any:
        if type(result) is Tensor:
            self.add(result)
            return result
        if type(result) is _Same:
            return self.tensors[result.number]
        return type(result)(list(map(self._perform, result))) if isinstance(result, tuple | list) else result


class ScriptWriter(_Describer):
    """Writes the script of a recording. `lines` becomes None if a rehearsal could miss a change."""

    def __init__(self, recorder: Recorder, arguments: Sequence[Tensor], widen: bool) -> None:
        super().__init__(arguments)
        self.lines: list[tuple[Hashable, _Cue]] | None = []
        self._recorder, self._widen = recorder, widen
        self._stood_in = set(self.numbers)
        self._derived: dict[int, int] = {}
        self._has_constants = False
        self._seen = self._recorded()

    @torch_private.hidden_from_dynamo
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recorder = kwargs or {}, self._recorder
        key = self._attempt(self._describe_seen_call, function, args, kwargs)
        start = len(recorder.run_once)
        result = function(*args, **kwargs)
        once = recorder.run_once[start:]
        self._attempt(self._write, key, function, tensors_in((*args, *kwargs.values())), result, once)
        self._seen = self._recorded()
        return result

    def finish(self, result: Result, is_plain: bool) -> None:
        self._attempt(self._finish, result, is_plain)

    def _attempt(self, action: Any, *args: Any) -> Any:
        try:
            return None if self.lines is None else action(*args)
        except _OffScript:
            self.lines = None

    def _require(self, condition: bool) -> None:
        if not condition:
            raise _OffScript

    def _saw_every_call(self) -> bool:
        """Scripted and native code, and a user's Function, reach the recorder without passing here."""
        return self._seen == self._recorded()

    def _recorded(self) -> tuple[int, int]:
        return len(self._recorder.autograd_marks), len(self._recorder.run_once)

    def _describe_seen_call(self, function: Any, args: Any, kwargs: Any) -> Hashable:
        self._require(self._saw_every_call())
        return self.describe_call(function, args, kwargs)

    def _write(self, key: Hashable, function: Any, operands: list[Tensor], result: Any, once: Any) -> None:
        assert self.lines is not None
        results = tensors_in([result])
        handled = operands + results
        self._require(not _is_users(function))
        self._require(not self._widen or all(t.dtype not in HALF_TYPES for t in handled))
        if not any(id(tensor) in self._stood_in or self._recorder.varies(tensor) for tensor in handled):
            reads_a_value = not all(tensors_in([returned]) for *_, returned in once)
            self._require(not reads_a_value or not any(map(self._recorder.knows_fill, results)))
            self.add_real_result(result)
            return self.lines.append((key, _Cue(is_real=True)))
        self._require(function not in READERS)
        cue = _Cue()
        for operator, args, kwargs, returned in once:
            outs = tensors_in([returned])
            self._require(not traits(operator).writes or not self._has_constants)  # all calls share them
            self._require(torch.Tag.dynamic_output_shape not in operator.tags)  # the script answers `len`
            self._require(bool(outs))  # else it read a value, which may differ next time
            if traits(operator).name == "lift_fresh":  # a literal, unless it was read out of tensors
                self._require(all(map(self._recorder.varies, operands)))
                self._has_constants = True
                cue.constants[self._derive(args[0])] = args[0]
            encoded = self._encode(args), self._encode(tuple(kwargs.items()))
            cue.derivations.append(Call(operator, *encoded, tuple(map(self._derive, outs))))
        cue.result = self._rehearsed(result)
        self.lines.append((key, cue))

    def _derive(self, tensor: Tensor) -> int:
        return self._derived.setdefault(id(tensor), -1 - len(self._derived))

    def _number(self, tensor: Tensor) -> int:
        self._require(id(tensor) in self._derived or id(tensor) in self.numbers.keys() - self._stood_in)
        return self._derived.get(id(tensor)) or self.numbers[id(tensor)]

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return Captured(self._number(value), (), (), value.dtype, None, False)
        return tuple(map(self._encode, value)) if isinstance(value, tuple | list) else value

    def _rehearsed(self, result: Any) -> Any:
        if isinstance(result, tuple | list):
            self._require(not hasattr(result, "_make"))
            return type(result)(list(map(self._rehearsed, result)))
        if not isinstance(result, Tensor):
            self._require(type(result) in _VALUES)
            return result
        if id(result) in self.numbers:
            return _Same(self.numbers[id(result)])
        self.add(result)
        self._stood_in.add(id(result))
        return _stand_in()

    def _finish(self, result: Result, is_plain: bool) -> None:
        self._require(is_plain and self._saw_every_call())
        self.ending = self.describe_ending(result)
        self.given = list(map(self._number, self._recorder.given))
        self.forms = list(map(_form, self._recorder.given))


def _stand_in() -> Tensor:
    """Every question about it is a torch call, which the script answers. Other code finds it empty."""
    return torch_private.bare_tensor()


def _is_users(function: Any) -> bool:
    """A mode does not see the Python inside a function that it was asked about."""
    return isinstance(function, FunctionType) and str(function.__module__).partition(".")[0] != "torch"


def _autocast_settings() -> Hashable:
    return tuple(torch.is_autocast_enabled(on) and torch.get_autocast_dtype(on) for on in ("cpu", "cuda"))


def _form(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad, counts_up(tensor)
