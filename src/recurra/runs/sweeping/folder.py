"""The files of a sweep, and the plan that all of its workers follow."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import filelock
from pydantic import ValidationError

from recurra.config import Config
from recurra.errors import InputError
from recurra.runs.folder import SWEEP, RunFolder, read_json, refusing_unwritable
from recurra.runs.sweeping.space import Space
from recurra.training import storage

Sampler = Literal["grid", "random", "tpe"]


class Plan(Config):
    """Two sweeps with equal plans are the same search, and may share a store."""

    recipe: dict[str, Any]
    space: Space
    sampler: Sampler
    prune: bool


class Identity(Config):
    """The content of `sweep.json`. A database's URL may hold a password, so it is never stored."""

    format: int = storage.FORMAT
    token: str  # Tells this folder's trials from those of other folders on the same store.
    study: str
    uses_database: bool
    plan: Plan


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity = path / SWEEP
        self.store = path / "trials.db"
        self.ranking = path / "ranking.csv"

    def trial(self, number: int) -> RunFolder:
        return RunFolder(self.path / f"trial-{number:03}")

    def trial_lock(self, number: int) -> filelock.BaseFileLock:
        """Held while a trial runs. The system frees a dead worker's, and another takes the trial over."""
        return filelock.FileLock(self.path / ".locks" / str(number), blocking=False)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Workers wait their turn to set the sweep up, to take a trial and to write the ranking."""
        lock = filelock.FileLock(self.path / ".locks" / "sweep")
        with refusing_unwritable(self.path):
            (self.path / ".locks").mkdir(parents=True, exist_ok=True)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def read_identity(self) -> Identity:
        content = read_json(self.identity, format=int, plan=dict)
        try:
            return Identity.model_validate(content)
        except ValidationError as error:
            raise InputError(f"{self.identity} is damaged. Restore it from a copy of the sweep.") from error


def require_same(plan: Plan, stored: Plan, where: str, remedy: str) -> None:
    differing = [name for name, value in plan if value != getattr(stored, name)]
    if plan.space == stored.space and list(plan.space) != list(stored.space):
        differing.append("order of keys")  # It numbers a grid's points.
    if differing:
        raise InputError(f"{where} holds a sweep that differs in its {' and '.join(differing)}. {remedy}")
