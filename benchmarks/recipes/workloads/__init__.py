"""Made-up data for each recipe, and its network as a plain script. Each module has a dict `WORKLOADS`."""

from collections.abc import Callable
from importlib import import_module
from pkgutil import iter_modules
from typing import NamedTuple


class Workload(NamedTuple):
    write: (
        Callable  # (folder, scale) -> (overrides, a file for `predict`). A scale of 10 is ten times the data.
    )
    plain: Callable | None  # (session) -> `plain.Script`, from its recipe and examples. None without steps.
    recurrent: bool
    stage: str | None = None  # The one whose steps are timed. By default, the last that takes steps.


def workloads():
    modules = (import_module(f"{__name__}.{found.name}") for found in iter_modules(__path__))
    return {name: each for module in modules for name, each in getattr(module, "WORKLOADS", {}).items()}
