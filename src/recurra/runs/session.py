"""Start a run or continue one, and take it to its result."""

import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import fields
from pathlib import Path

import torch

import recurra
from recurra import tasks
from recurra.data.splits import Splits
from recurra.errors import InputError, RunError
from recurra.runs import syntax
from recurra.runs.display import Display
from recurra.runs.folder import RunFolder
from recurra.runs.recipe import Source, resolve, to_yaml
from recurra.runs.report import render_report
from recurra.runs.run import Run, load
from recurra.runs.syntax import Overrides
from recurra.tasks import Recipe, Task
from recurra.tasks.base import Facts
from recurra.training import Callback, Trainer, devices, randomness, storage
from recurra.training.checkpoints import Checkpoints
from recurra.training.journal import Journal
from recurra.training.loop import DivergedError

log = logging.getLogger(__name__)

# Any other key would change the model, the order of the data or the meaning of what is stored.
CHANGEABLE = (
    "data.path",
    "train.device",
    "train.epochs",
    "train.max_steps",
    "train.patience",
    "train.lr",
    "train.clip_norm",
    "train.log_every",
    "train.checkpoint_every",
    "train.checkpoint_seconds",
)


def train(
    recipe: Source,
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Train a recipe into a new run folder.

    Args:
        recipe: a shipped name, the path of a YAML file, or a dict.
        overrides: `["train.lr=0.01"]` or `{"train.lr": 0.01}`.
        out: a new or empty folder. By default, the first free one of `runs/NAME`, `runs/NAME-2`, ...
        progress: show the loss, speed and time left on standard output.
        callbacks: hooks into the loop. They are code, so give them to `resume` again.
    """
    resolved = resolve(recipe, overrides)
    folder = None if out is None else RunFolder(Path(out).expanduser())
    if folder is not None:
        folder.require_unused()
    session = Session(resolved)  # Reads the data first: bad input leaves no folder behind.
    folder = folder or RunFolder.numbered(resolved.task if isinstance(recipe, Mapping) else Path(recipe).stem)
    with folder.locked():
        folder.require_unused()
        return session.run(folder, progress, callbacks)


def resume(
    path: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    progress: bool = True,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Continue a run from its newest checkpoint. `overrides` may extend it or say where its data went."""
    folder = RunFolder(Path(path).expanduser())
    folder.require_run()
    changes = dict(syntax.assignments(overrides))
    with folder.locked():
        recipe = resolve(folder.recipe, changes)
        if not folder.description.exists():  # It was stopped between writing its first two files.
            return Session(recipe).run(folder, progress, callbacks)
        description = folder.read_description()
        finished = all(file.exists() for file in (folder.weights, folder.report, folder.result))
        if not _differs(recipe, resolve(description["recipe"]), folder) and finished:
            log.info("%s has finished. To extend it, raise train.epochs or train.max_steps.", folder.path)
            return load(folder.path)
        session = Session(recipe, description["facts"])
        if changed := [
            split for split, old in description["data"].items() if session.fingerprints[split] != old
        ]:
            raise InputError(
                f"the data has changed since {folder.path} began ({', '.join(changed)}). "
                "Set data.path to the original files, or start a new run."
            )
        return session.run(folder, progress, callbacks)


def _differs(recipe: Recipe, stored: Recipe, folder: RunFolder) -> bool:
    """Raises for a difference that a run cannot take, whether from an override or an edited recipe.yaml."""
    new, old = (dict(syntax.assignments(each.model_dump())) for each in (recipe, stored))
    changed = sorted(key for key in new | old if new.get(key) != old.get(key))
    if fixed := [key for key in changed if key not in CHANGEABLE]:
        raise InputError(
            f"{', '.join(fixed)} cannot change within a run, and {folder.path} began with another value. "
            f"Start a new run, or change only {', '.join(CHANGEABLE)}."
        )
    return bool(changed)


class Session:
    """A recipe with its data read and its model built."""

    def __init__(self, recipe: Recipe, facts: Facts | None = None) -> None:
        task_type = tasks.find(recipe.task)
        device = devices.choose(recipe.train.device)
        randomness.seed_all(recipe.seed)
        self.data: Splits = task_type.read(recipe)
        self.fingerprints = {
            split.name: task_type.fingerprint(getattr(self.data, split.name)) for split in fields(Splits)
        }
        self.task: Task = task_type(
            recipe, task_type.describe(recipe, self.data.train) if facts is None else facts
        )
        self.task.model.to(device)
        self.stages = self.task.stages(self.data.train, self.data.valid)

    def run(self, folder: RunFolder, progress: bool, callbacks: Sequence[Callback]) -> Run:
        again = f"recurra resume {shlex.quote(str(folder.path))}"
        try:
            self._describe(folder)
            trainer = Trainer(
                self.task.model,
                self.stages,
                checkpoints=Checkpoints(folder.checkpoints),
                journal=Journal(folder.metrics),
                weights_file=folder.weights,
                callbacks=[*self._own_callbacks(folder, progress), *callbacks],
            )
            with closing(trainer):
                log.info("Training into %s", folder.path)
                trainer.run()
                self._conclude(folder, trainer)
        except DivergedError as error:
            raise DivergedError(
                f"{error}. The last good weights are kept. Try a lower rate: {again} train.lr=..."
            ) from error
        except RunError as error:
            raise RunError(f"{error}. Continue with: {again}") from error
        except OSError as error:
            raise RunError(f"{error}. Earlier checkpoints are intact. Mend that, then: {again}") from error
        return Run(folder, self.task)

    def _own_callbacks(self, folder: RunFolder, progress: bool) -> list[Callback]:
        """What watches every run, from a recipe or from `fit`, in the process that writes the folder."""
        return [Display()] if progress else []

    def _describe(self, folder: RunFolder) -> None:
        for outdated in (folder.result, folder.report):
            outdated.unlink(missing_ok=True)
        storage.write_atomically(folder.recipe, to_yaml(self.task.recipe).encode())
        description = {
            "format": storage.FORMAT,
            "recurra": recurra.__version__,
            "recipe": self.task.recipe.model_dump(mode="json"),
            "facts": self.task.facts,
            "data": self.fingerprints,
        }
        storage.write_json(folder.description, description)

    @torch.no_grad()
    def _conclude(self, folder: RunFolder, trainer: Trainer) -> None:
        """The one look at the test split. `result.json` is written last: it marks the run as finished."""
        self.task.model.eval()
        test = self.task.evaluate(self.data.test)
        trainer.record("test", test)
        result = {
            "test": test,
            "valid": trainer.progress.best,
            "baseline": self.task.baseline(self.data.test),
            "steps": trainer.progress.steps,
            "seconds": round(trainer.seconds, 2),
        }
        page = render_report(folder, self.task, result, self.task.pictures(self.data.valid))
        storage.write_atomically(folder.report, page.encode())
        storage.write_json(folder.result, result)
