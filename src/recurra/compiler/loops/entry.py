"""Where a call enters the compiler, and what is remembered about its module or function."""

import os
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from recurra.compiler import exporting, torch_private
from recurra.compiler.errors import users_level
from recurra.compiler.loops import reports
from recurra.compiler.loops.following import call
from recurra.compiler.watching.watcher import is_watching


@dataclass
class _History:
    last: reports.Report | None = None
    is_known: bool = False  # something has been compiled, or the user has been told that nothing was
    without_loops: dict[Hashable, reports.Report] = field(default_factory=dict)  # by kind of call


_histories: dict[int, _History] = {}


@torch_private.skipped_by_dynamo
def enter(owner: Any, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)`, with the loops that it reaches compiled."""
    if torch.compiler.is_dynamo_compiling() or is_watching() or torch_private.dynamo_callback():
        return function(*args, **kwargs)
    return _enter(owner, function, args, kwargs)


def _enter(owner: Any, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if reports.is_open():
        return (function if _is_observed() else call(function))(*args, **kwargs)
    history = _histories.get(id(owner)) or _new_history(owner)
    settings = [arg if type(arg) in (bool, str) else type(arg) for arg in (*args, *kwargs.values())]
    kind = function, getattr(owner, "training", None), torch.is_grad_enabled(), *kwargs, *settings
    if kind in history.without_loops:  # following its calls would only cost time
        history.last = history.without_loops[kind]
        return function(*args, **kwargs)
    if _is_observed() or os.environ.get("RECURRA_BACKEND") == "eager":
        return function(*args, **kwargs)
    with reports.Report() as history.last:
        result = call(function)(*args, **kwargs)
    report = history.last
    if (
        not any(loop.iterations for loop in report.loops.values())
        and not report.has_scans
        and len(history.without_loops) < 64
    ):
        history.without_loops[kind] = report
    if not history.is_known:
        history.is_known = True
        if not report.has_scans and not any(loop.fused for loop in report.loops.values()):
            name = getattr(owner, "__name__", type(owner).__name__)
            message = f"accelerate compiled no loop in this call of {name}. recurra.explain says why."
            warnings.warn(message, RuntimeWarning, stacklevel=users_level())
    return result


def explain(owner: Any, with_code: bool) -> str:
    history = _histories.get(id(owner))
    if history is None or history.last is None:
        return "There is no call to explain. Give it to recurra.accelerate, and call it first."
    return history.last.text(with_code)


def _new_history(owner: Any) -> _History:
    weakref.finalize(owner, _histories.pop, id(owner), None).atexit = False
    return _histories.setdefault(id(owner), _History())


def _is_observed() -> bool:
    """Exporters, transforms and counters must see the operations as they were written."""
    return exporting.is_active() or torch_private.is_transformed() or torch_private.has_foreign_mode()
