"""Runs a rewritten loop: a kernel takes each run of like iterations, and the loop's own body the others."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra.compiler import backend, recordings, torch_private, tree
from recurra.compiler.errors import CompileError
from recurra.compiler.launch import launch
from recurra.compiler.loops import reports
from recurra.compiler.loops.indices import Iterations
from recurra.compiler.loops.items import Items, items_of
from recurra.compiler.loops.layout import Form, Layout, forms_of, forms_without_time
from recurra.compiler.loops.probing import Probe, roots_of
from recurra.compiler.loops.results import hand_over
from recurra.compiler.problem import Problem
from recurra.compiler.recordings import Binding, Recording
from recurra.compiler.running import is_ordinary, refusal_by_the_back_end
from recurra.compiler.torch_private import storage_of
from recurra.compiler.tracing.plain_forms import widened
from recurra.compiler.tracing.trace import Trace
from recurra.compiler.watching.accesses import SideEffectError
from recurra.compiler.watching.watcher import Stopped, is_watching

MIN_ITERATIONS = 4
MIN_OPERATIONS = 24  # in all; fewer take less time than a kernel's launch
_MAX_ATTEMPTS = 3  # at consecutive iterations, since the first ones are often unlike the rest
_MAX_VARIANTS = 64
_FREE_RECORDINGS, _HITS_FOR_A_RECORDING = 48, 16
_PAUSE = 32  # runs of a loop for which a kernel is not tried again where one of its checks has failed


class _Recorded(NamedTuple):
    recording: Recording
    layout: Layout
    forms: Sequence[Form]
    start: int
    paused_until: Counter[int]  # a run of the loop, by the iteration that the kernel starts at
    gets_gradients: Sequence[bool] = ()
    depends_on_values: bool = False
    time_axes: Mapping[int, int | None] = MappingProxyType({})  # of a refusal, by the number of the tensor


class _Match(NamedTuple):
    recorded: _Recorded
    binding: Binding
    iterations: Iterations
    problem: Problem | None = None
    plain: int = 0  # iterations to leave to Python afterwards
    needs_lead: bool = False  # Python must run the first, since others may hold the first state


_recorded: dict[Hashable, tuple[_Recorded, ...]] = {}
_runs: Counter[Hashable] = Counter()
_spent: Counter[Hashable] = Counter()  # on recordings, less what their use has earned


def loop(body: Any, iterable: Any, dead: tuple[str, ...]) -> Any:
    """The items for which the loop's own body must run. `dead` names variables that nothing reads later."""
    report, items = (
        reports.loop_at(body.__code__.co_filename, body.__code__.co_firstlineno),
        items_of(iterable),
    )
    if items is None:
        report.why = f"the items of its {type(iterable).__name__} are not known to be tensors or numbers"
        return iterable
    report.iterations += len(items)
    if len(items) < MIN_ITERATIONS or is_watching() or not reports.is_open():
        report.why = f"it has fewer than {MIN_ITERATIONS} iterations"
        return iterable
    return _iterate(body, items, dead, report)


def _iterate(body: Any, items: Items, dead: tuple[str, ...], report: reports.Loop) -> Iterator[Any]:
    done = misses = 0
    has_led = False
    _runs[body.__code__] += 1
    while misses < _MAX_ATTEMPTS and len(items) - done >= MIN_ITERATIONS:
        try:
            fused, plain = _fuse(body, items, done, dead, report, has_led)
            done, misses, has_led = done + fused, misses * (not fused), not fused and (plain > 0 or has_led)
        except CompileError as refusal:
            report.why = refusal.without_remedy()
            if not isinstance(refusal, SideEffectError):
                break
            plain, misses, has_led = 1, misses + 1, False
        for _ in range(plain):
            yield items.at(done)
            done += 1
    yield from items.after(done)


def _fuse(
    body: Any, items: Items, start: int, dead: tuple[str, ...], report: reports.Loop, has_led: bool
) -> tuple[int, int]:
    """How many iterations a kernel has run, and how many Python must run next."""
    code, owner = body.__code__, _owner_of(body)
    key = (
        code,
        type(owner),
        repr(items.form),
        torch_private.thread_modes(),
        backend.variant(torch.device("cpu")),
    )
    account = id(code), id(owner)
    if match := _find(key, body, items, start):
        _spent[account] = max(_spent[account] - 1, 0)
    elif _spent[account] >= _FREE_RECORDINGS * _HITS_FOR_A_RECORDING:
        raise CompileError("a loop that reads other numbers or shapes at nearly every call")
    else:
        _spent[account] += _HITS_FOR_A_RECORDING
        _recorded[key] = (_record(body, items, start, dead), *_recorded.get(key, ()))[:_MAX_VARIANTS]
        if not (match := _find(key, body, items, start)):
            raise SideEffectError("iterations that are too few, or that share memory with what they write")
    (recording, layout, *_), gets_gradients = match.recorded, match.recorded.gets_gradients
    if recording.refusal:
        may_pass = layout.decisions or match.recorded.depends_on_values
        raise (SideEffectError if may_pass else type(recording.refusal))(*recording.refusal.args)
    assert match.problem is not None and recording.script is not None
    if match.iterations.count * len(recording.script.lines) < MIN_OPERATIONS:
        raise CompileError("a loop with less work than a kernel's launch")
    if match.recorded.depends_on_values and torch_private.has_saved_tensor_hooks():
        raise CompileError("a branch on a tensor or a sort under `checkpoint`, whose rerun must be the same")
    if match.needs_lead and not has_led:
        return 0, layout.period
    _check_gradients(layout, match.binding, gets_gradients[len(match.problem.init) :])
    try:
        if refusal := refusal_by_the_back_end(match.binding, match.problem):
            raise refusal
        with torch_private.without_autocast():
            result = launch(match.binding, match.problem)
    except CompileError:
        raise
    except (
        ArithmeticError,
        LookupError,
        RuntimeError,
        ValueError,
    ):  # nothing has changed yet, and the loop raises its own errors
        match.recorded.paused_until[start] = _runs[code] + _PAUSE
        return 0, 0
    outputs = [
        t if flows else t.detach() for t, flows in zip(result.state + result.ys, gets_gradients, strict=True)
    ]
    hand_over(layout, match.iterations, outputs[: len(result.state)], outputs[len(result.state) :])
    fused = match.iterations.count * layout.period
    report.add(recording.plan, fused)
    return fused, match.plain


def _check_gradients(layout: Layout, binding: Binding, gets_gradients: Sequence[bool]) -> None:
    """Only a write under `no_grad` leaves the tensor's history as it was."""
    places = (output.place for output in layout.outputs for _ in output.dtypes)
    for place, flows in zip(places, gets_gradients, strict=True):
        holder = binding.objects[place.source]
        is_tracked = place.dim is not None and holder.requires_grad and torch.is_grad_enabled()
        if is_tracked and (holder.is_leaf or not flows):
            raise CompileError("a write without gradients into a tensor that has them")


def _find(key: Hashable, body: Any, items: Items, start: int) -> _Match | None:
    roots, has_failed = roots_of(items), False
    for recorded in _recorded.get(key, ()):
        try:
            binding = recorded.recording.bind(body, roots)
            match = binding and _match(recorded, binding, items, start)
        except (ArithmeticError, LookupError, TypeError, ValueError, RuntimeError):  # as the loop will
            continue
        if match and recorded.paused_until[start] > _runs[body.__code__]:
            has_failed |= recorded.start == start
        elif match:
            return match
    if has_failed:
        raise SideEffectError("iterations that branch differently on a tensor, sort equal values or fail")
    return None


def _match(recorded: _Recorded, binding: Binding, items: Items, start: int) -> _Match | None:
    layout, end = recorded.layout, len(items)
    iterations = layout.iterations(start, end, items.columns, binding.objects)
    if recorded.recording.refusal:
        is_alike = forms_without_time(binding.objects, recorded.time_axes) == recorded.forms
        is_alike &= recorded.start == start or not recorded.depends_on_values
        return _Match(recorded, binding, iterations) if iterations.count and is_alike else None
    if iterations.count < 2 or layout.find_links(iterations) != layout.links:
        return None
    # Later iterations may take another branch, and read any variable that these left.
    is_last = start + iterations.count * layout.period == end
    plain = layout.period if layout.leaves_values or not is_last else 0
    iterations.count -= bool(plain)
    init, xs = layout.arguments(iterations)
    written = _written(layout, binding)
    if forms_of(init, xs) != recorded.forms or written is None:
        return None
    firsts = (binding.objects[leaf] for each in layout.carried if not each.stays for leaf in each.leaves)
    needs_lead = layout.collects_state or (bool(written) and not written.isdisjoint(map(storage_of, firsts)))
    if written:  # the kernel's backward needs what they hold now
        init, xs = ([t.clone() if storage_of(t) in written else t for t in group] for group in (init, xs))
    return _Match(recorded, binding, iterations, _problem(None, init, xs), plain, needs_lead)


def _written(layout: Layout, binding: Binding) -> set[int] | None:
    """The memory that the loop writes into. None if it also reads any of that under another name."""
    numbers = [*{output.place.source for output in layout.outputs if output.place.dim is not None}]
    mutated = [each.leaves[0] for each in layout.carried if each.is_mutated]
    written = {storage_of(binding.objects[number]) for number in numbers + mutated}
    if not written:
        return written
    read = [place.source for place in layout.reads if place.dim is not None and place.source not in numbers]
    read += [leaf for each in layout.carried if mutated and not each.is_mutated for leaf in each.leaves]
    others = [*map(binding.objects.__getitem__, read), *(s for s in binding.sources if isinstance(s, Tensor))]
    are_apart = len(written) == len(numbers + mutated) and written.isdisjoint(map(storage_of, others))
    return written if are_apart else None


def _problem(step: Any, init: list[Tensor], xs: list[Tensor]) -> Problem:
    if torch_private.is_autocasting():
        init, xs = widened(init), widened(xs)
    return Problem(
        step, init, xs, tree.flatten(init)[1], tree.flatten(xs)[1], None, False, None, finds_batch=True
    )


def _record(body: Any, items: Items, start: int, dead: tuple[str, ...]) -> _Recorded:
    probe = Probe(body, items, start, dead)
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices), torch_private.keeping_saved_tensors():
        try:
            probe.find_layout()
            init, xs = probe.layout.arguments(probe.iterations())
            if not all(map(is_ordinary, init + xs)) or len({t.device for t in init + xs}) > 1:
                raise CompileError("tensors of a special kind, or on several devices")
            problem, narrow = _problem(probe.step, init, xs), recordings.narrow_type(xs[0].device)
            backend.kernel_type(problem.device)
            with torch_private.without_autocast():
                arguments = [*problem.init, *(x[0] for x in problem.xs)]
                trace = Trace(problem, arguments, probe.watcher, widen=narrow is not None, assumes=True)
        except (Exception, Stopped) as error:
            refusal = probe.watcher.refusal or recordings.refusal_for(error)
            has_failed = type(error) is RuntimeError  # perhaps on this iteration's values alone
            refused = Recording(probe.watcher.compile((), probe.objects), refusal=refusal)
            axes = {place.source: place.dim for place in probe.run.slots}
            forms = forms_without_time(probe.objects, axes)
            return _Recorded(
                refused, Layout(*probe.layout[:4]), forms, start, Counter(), (), has_failed, axes
            )
        binding = recordings.planned(trace, narrow, probe.objects)
    forms, flows, has_assumed = forms_of(init, xs), trace.gets_gradients(), trace.recorder.has_assumed
    return _Recorded(binding.recording, probe.layout, forms, start, Counter(), flows, has_assumed)


def _owner_of(body: Any) -> Any:
    """One loop in a library serves many models."""
    names = body.__code__.co_freevars
    return body.__closure__[names.index("self")].cell_contents if "self" in names else None
