"""Takes trials from the store and trains them, until none is left."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import filelock
import optuna
from optuna.trial import TrialState

from recurra.errors import InputError, RunError
from recurra.plugins import UntrustedError
from recurra.runs import session
from recurra.runs.display import format_score
from recurra.runs.folder import RunFolder
from recurra.runs.recipe import resolve_stored
from recurra.runs.run import Run
from recurra.runs.sweeping import ranking
from recurra.runs.sweeping.store import FAILURES, Store
from recurra.training import Callback, Metric, Scores, Trainer
from recurra.training.loop import DivergedError

log = logging.getLogger(__name__)


class Pruning(Callback):
    """Reports the last stage's validation scores, and stops a trial that lags."""

    def __init__(self, trial: optuna.Trial, reported: int) -> None:
        self.trial, self.reported = trial, reported  # A resumed trial repeats some epochs.

    def after_validation(self, trainer: Trainer, scores: Scores) -> None:
        at = trainer.progress
        epoch = at.epoch + (at.batch > 0)
        if trainer.stage is trainer.stages[-1] and epoch > self.reported:
            self.trial.report(scores[trainer.stage.metric.name], epoch)
            # A trial pruned now would swallow the signal, and the sweep would go on.
            if at.step < trainer.planned_steps and self.trial.should_prune() and not trainer.is_stopping:
                raise optuna.TrialPruned


def work(store: Store, metric: Metric) -> None:
    for number in _claims(store):
        trial, values = store.open(number)
        state, score, note = _outcome(store, trial, values, metric)
        trial.set_user_attr("note", note)
        store.study.tell(trial, score, state)
        with store.folder.locked():
            ranking.write(store, metric)
        shown = " ".join(f"{key}={ranking.format_value(value)}" for key, value in values.items())
        verdict = note or f"valid {metric.name} {format_score(score)}"
        log.info("Trial %d (%d of %d)  %s  %s", number, number + 1, store.budget, shown, verdict)


def _claims(store: Store) -> Iterator[int]:
    """Trials that are this worker's alone while it holds them. Those of dead workers come first."""
    while True:
        with store.folder.locked():
            claim = _claim(store)
        if claim is None:
            return
        try:
            yield claim[0]
        finally:
            claim[1].release()


def _claim(store: Store) -> tuple[int, filelock.BaseFileLock] | None:
    for number in store.unfinished():
        with suppress(filelock.Timeout):
            (lock := store.folder.trial_lock(number)).acquire()
            if number in store.unfinished():  # Its worker may have finished it a moment ago.
                return number, lock
            lock.release()
    if (added := store.add()) is None:
        return None
    (lock := store.folder.trial_lock(added)).acquire()
    return added, lock


def _outcome(
    store: Store, trial: optuna.Trial, values: dict[str, Any], metric: Metric
) -> tuple[TrialState, float | None, str]:
    """A fault of the trial's own ends the trial. A signal, a full disk or changed data ends the worker."""
    folder = store.folder.trial(trial.number)
    is_resumed = folder.recipe.exists()
    try:
        return TrialState.COMPLETE, _train(store, trial, values, folder).result["valid"][metric.name], ""
    except optuna.TrialPruned:
        return TrialState.PRUNED, None, "pruned"
    except DivergedError:  # As pruned, it teaches TPE to keep away; a failed trial teaches nothing.
        return TrialState.PRUNED, None, "diverged"
    except (RunError, OSError, UntrustedError, *FAILURES):
        raise
    except Exception as error:
        if is_resumed and isinstance(error, InputError):
            raise
        cause = str(error).partition("\n")[0]
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        return TrialState.FAIL, None, f"failed: {kind}{cause}"


def _train(store: Store, trial: optuna.Trial, values: dict[str, Any], folder: RunFolder) -> Run:
    callbacks = [Pruning(trial, store.trials()[trial.number].last_step or -1)]
    if folder.recipe.exists():
        return session.resume(folder.path, progress=False, callbacks=callbacks)
    overrides = [f"{key}={value}" for key, value in values.items()]
    recipe = resolve_stored(RunFolder(store.folder.path), store.plan.recipe, overrides)
    return session.train(recipe, out=folder.path, progress=False, callbacks=callbacks)
