"""A trained model, opened from its run folder."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from torch import nn

from recurra import tasks
from recurra.errors import InputError
from recurra.runs.folder import RunFolder, read_json
from recurra.runs.recipe import resolve
from recurra.tasks import Recipe, Task
from recurra.training import Record, Scores, devices, storage
from recurra.training.journal import Journal

if TYPE_CHECKING:
    from pandas import DataFrame


class Run:
    """What `train`, `resume` and `load` return."""

    def __init__(self, folder: RunFolder, task: Task) -> None:
        self._folder, self._task = folder, task
        task.model.eval()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def recipe(self) -> Recipe:
        return self._task.recipe

    @property
    def model(self) -> nn.Module:
        """The network with its best weights, in evaluation mode."""
        return self._task.model

    @property
    def result(self) -> dict[str, Any]:
        """The content of `result.json`."""
        if not self._folder.result.exists():
            raise InputError(f"{self.path} has not finished. Continue it with `recurra resume {self.path}`.")
        return read_json(self._folder.result, "test", "valid", "baseline", "steps", "seconds")

    @property
    def metrics(self) -> list[Record]:
        return Journal(self._folder.metrics).read()

    @torch.no_grad()
    def predict(self, inputs: Any) -> "DataFrame":
        """Predictions for a file, or for data in memory, one row each."""
        self.model.eval()
        return self._task.predict(
            Path(inputs).expanduser() if isinstance(inputs, str | os.PathLike) else inputs
        )

    @torch.no_grad()
    def evaluate(self, data: str | os.PathLike[str] | None = None) -> Scores:
        """Scores on the labelled files at `data`, or else on the recipe's test split."""
        task = self._task
        self.model.eval()
        if data is not None:
            return task.evaluate(task.read_examples(Path(data).expanduser()))
        test = task.read(task.recipe).test
        if task.fingerprint(test) != self._folder.read_description()["data"]["test"]:
            raise InputError(
                f"the test data has changed since {self.path} was trained. "
                f"To score the new data, name it: `recurra eval {self.path} DATA`."
            )
        return task.evaluate(test)


def load(path: str | os.PathLike[str]) -> Run:
    """Open a run with the best weights that it has saved. Only `model.json` and the weights are needed."""
    folder = RunFolder(Path(path).expanduser())
    folder.require_run()
    if not folder.weights.exists():
        raise InputError(f"{folder.path} has no model yet. Train it with `recurra resume {folder.path}`.")
    description = folder.read_description()
    recipe = resolve(description["recipe"])
    with torch.random.fork_rng(devices=[]):  # Opening a run leaves the caller's random numbers alone.
        task = tasks.find(recipe.task)(recipe, description["facts"])
    try:
        task.restore(storage.read_weights(folder.weights))
    except (OSError, SafetensorError, ValueError, RuntimeError) as error:
        raise InputError(
            f"cannot load {folder.weights}: {error}. Restore it from a copy, "
            f"or remove it and run `recurra resume {folder.path}` to write it again."
        ) from error
    task.model.to(devices.choose("cpu" if recipe.train.device == "cpu" else "auto"))
    return Run(folder, task)
