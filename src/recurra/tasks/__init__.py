"""One job a file: its recipe, data, model, loss, scores, predictions and pictures."""

from importlib import import_module

from recurra.errors import InputError, suggest
from recurra.tasks.base import Recipe, Task

# Named, not imported, so that a run loads only the libraries of its own task.
TASKS = {
    "pixels": "recurra.tasks.pixels:PixelTask",
}


def find(name: object) -> type[Task]:
    if not isinstance(name, str) or name not in TASKS:
        fault = "the recipe has no `task`" if name is None else f"there is no task {name!r}"
        raise InputError(f"{fault}. {suggest(str(name), TASKS)}")
    module, _, task = TASKS[name].partition(":")
    return getattr(import_module(module), task)


__all__ = ["TASKS", "Recipe", "Task", "find"]
