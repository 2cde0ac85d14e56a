"""One module a task. Its `tiny(folder, recipe)` shrinks the named recipe to a fraction of a second.

It writes data into the folder, and returns the overrides and a file for `predict`.
"""

from importlib import import_module

from recurra.runs.recipe import resolve


def shrink(recipe, folder):
    folder.mkdir(parents=True, exist_ok=True)
    return import_module(f"tests.tiny.{resolve(recipe).task.replace('-', '_')}").tiny(folder, recipe)
