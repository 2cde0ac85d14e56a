"""The two ways to a plan: record the step, or find a recording whose guards still hold."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra.compiler import backend, torch_private, tree
from recurra.compiler.errors import CompileError, raised_at
from recurra.compiler.plan import MAX_CACHED, Plan, plan_for
from recurra.compiler.problem import Problem, Result
from recurra.compiler.tracing.recorder import counts_up
from recurra.compiler.tracing.script import Script
from recurra.compiler.tracing.trace import Trace
from recurra.compiler.watching.accesses import SideEffectError
from recurra.compiler.watching.guards import Check
from recurra.compiler.watching.watcher import Watcher

MAX_VARIANTS = 32  # of one step's code, for one form of arguments
_EXACT_REFUSALS = 6
_recordings: OrderedDict[Hashable, tuple["Recording", ...]] = OrderedDict()


class Recording(NamedTuple):
    """A step that cannot be fused has a refusal, and also a script if its operations alone are the cause.

    With neither, it stores something and was a scan's only step, which Python runs.
    """

    check: Check | None
    plan: Plan | None = None
    refusal: CompileError | None = None
    script: Script | None = None
    indices: tuple[tuple[int, bool], ...] = ()  # the given integer tensors, and whether each counts up
    leaves_state: bool = False

    def bind(self, step: Any, restart: Sequence[Tensor] | None) -> "Binding | None":
        """None if the step would not do now what it did then."""
        found = self.check and self.check(step, restart, torch_private.active_function_modes())
        if not found:
            return None
        if self.script is None:
            return Binding(self, objects=found[1])
        given = self.script.given(found[0])
        if given is None or (
            self.indices and any(counts_up(given[at]) != counts for at, counts in self.indices)
        ):
            return None
        return Binding(self, given, *found)


class Binding(NamedTuple):
    """A recording with the tensors of one call."""

    recording: Recording
    given: Sequence[Tensor] = ()
    sources: Sequence[Any] = ()
    objects: Sequence[Any] = ()  # that a compiled loop reads or writes around its kernel
    sections: Mapping[str, Callable[[], bool]] = {}  # whether what a Function reads is still the same

    @property
    def roots(self) -> list[Tensor]:
        """The tensors from outside that get gradients."""
        return [source for source in self.sources if isinstance(source, Tensor) and source.requires_grad]

    def is_unchanged(self, section: str) -> bool:
        return section not in self.sections or self.sections[section]()

    def replayed(self, problem: Problem) -> Problem:
        """The same scan by the script, whatever has become of the objects that the step read."""
        script, states = self.recording.script, len(problem.init)
        assert script is not None

        def step(state: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], Any]:
            if not self.is_unchanged("forward"):
                raise RuntimeError(
                    "A value that an autograd.Function reads was changed after the forward pass."
                )
            outputs = script.step(self.sources, [*state, *x])
            return outputs[:states], tree.unflatten(script.y_structure, outputs[states:])

        structures = tree.flatten(problem.init)[1], tree.flatten(problem.xs)[1]
        order = problem.lengths, problem.reverse
        return Problem(step, problem.init, problem.xs, *structures, *order, None, problem.finds_batch)


def find(problem: Problem) -> Binding | None:
    key = _key(problem)
    variants = _recordings.get(key, ())
    for at, recording in enumerate(variants):
        fits = recording.script or recording.refusal or _has_one_step(problem)
        if fits and (binding := recording.bind(problem.step, problem.restart)):
            if at > 1:
                _recordings[key] = recording, *variants[:at], *variants[at + 1 :]
            return binding
    return None


def record(
    problem: Problem, state: Sequence[Tensor], x: Sequence[Tensor]
) -> tuple[Binding, Result, Callable[[], None]]:
    """Runs the real first step on these arguments. The function takes back the numbers that it drew."""
    key, before = _key(problem), _generator_states(problem.device)
    watcher = Watcher(problem.step, problem.restart)
    result = problem.advance(state, x, watcher.run)
    if watcher.only_filled_torchs_caches():  # so that a process's first call gives the bits of its later ones
        _set_generator_states(problem.device, before)
        watcher = Watcher(problem.step, problem.restart)
        result = problem.advance(state, x, watcher.run)
    after = _generator_states(problem.device)
    binding = _recorded(problem, [*state, *x], watcher, _recordings.get(key, ()))
    if binding.recording.check:
        _recordings[key] = (binding.recording, *_recordings.get(key, ()))[:MAX_VARIANTS]
        if len(_recordings) > MAX_CACHED:
            _recordings.popitem(last=False)

    def rewind() -> None:  # unless another thread has drawn since
        script = binding.recording.script
        if script and script.draws and all(map(torch.equal, after, _generator_states(problem.device))):
            _set_generator_states(problem.device, before)

    return binding, result, rewind


def _recorded(
    problem: Problem, arguments: Sequence[Tensor], watcher: Watcher, earlier: Sequence[Recording]
) -> Binding:
    if watcher.leaves_state and _has_one_step(problem) and not watcher.refusal:
        return Binding(
            Recording(watcher.compile(), leaves_state=True)
        )  # no later step would undo a trial's stores
    wrote_tensors = not watcher.refusal and not watcher.accesses.tensors_are_unchanged()
    narrow = narrow_type(problem.device)
    try:
        with torch_private.without_autocast():
            trace = None if watcher.refusal else Trace(problem, arguments, watcher, widen=narrow is not None)
    except Exception as error:  # the real step has run, so this is the recorder's failing
        watcher.refuse(refusal_for(error))
    if watcher.refusal:
        refusal = watcher.refusal.at(watcher.place)
        # A step that counts would fail exact guards at every call. The loop is right whatever they say.
        repeats = sum(str(each.refusal) == str(refusal) for each in earlier)
        return Binding(Recording(watcher.compile(quantities=repeats < _EXACT_REFUSALS), refusal=refusal))
    assert trace is not None
    if wrote_tensors and trace.writer.reads_values:  # the trial may have taken another course
        what = "a step that writes to a captured tensor"
        return Binding(Recording(None, refusal=SideEffectError(what, "Carry it in the state.", trace.place)))
    return planned(trace, narrow)


def planned(trace: Trace, narrow: str | None, objects: Sequence[Any] = ()) -> Binding:
    """Later bindings find their own `objects`."""
    given, sources = trace.recorder.given[:], trace.writer.sources
    indices = tuple((at, counts_up(t)) for at, t in enumerate(given) if t.dtype in (torch.int32, torch.int64))
    check = trace.watcher.compile(sources, objects)
    recording = Recording(check, None, None, trace.script, indices, trace.watcher.leaves_state)
    try:
        with torch_private.without_autocast():
            recording = recording._replace(plan=plan_for(trace, narrow))
    except Exception as error:
        recording = recording._replace(refusal=refusal_for(error).at(trace.place))
    found = check(*trace.watcher.roots, torch_private.active_function_modes())
    return Binding(recording, given, sources, objects, found[2] if found else {})


def _has_one_step(problem: Problem) -> bool:
    return (problem.steps if problem.lengths is None else int(problem.lengths.max())) == 1


def narrow_type(device: torch.device) -> str | None:
    is_narrow = torch.is_autocast_enabled(device.type)
    return str(torch.get_autocast_dtype(device.type)).removeprefix("torch.") if is_narrow else None


def refusal_for(error: BaseException) -> CompileError:
    if isinstance(error, CompileError):
        return type(error)(*error.args)
    return CompileError(f"this step, which cannot be recorded ({error!r:.200})", place=raised_at(error))


def _key(problem: Problem) -> tuple[Any, ...]:
    """All about a call but T and what the guards check."""
    device, author = problem.device, getattr(problem.step, "__code__", type(problem.step))
    return (
        author,
        *[(state.shape, state.dtype, state.requires_grad) for state in problem.init],
        *[(x.shape[1:], x.dtype, x.requires_grad) for x in problem.xs],
        (problem.state_structure, problem.x_structure, problem.finds_batch, torch_private.thread_modes()),
        (device, backend.variant(device)),
    )


def _generator_states(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


def _set_generator_states(device: torch.device, states: list[Tensor]) -> None:
    torch.set_rng_state(states[0])
    if device.type == "cuda":
        torch.cuda.set_rng_state(states[1], device)
