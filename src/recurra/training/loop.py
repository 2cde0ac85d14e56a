"""The training loop: stages, updates, validation, checkpoints and exact resumption."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recurra.errors import RunError
from recurra.training import devices, randomness, storage
from recurra.training.callbacks import Callback, overridden
from recurra.training.checkpoints import Checkpoints
from recurra.training.journal import Journal
from recurra.training.optimisers import learning_rate
from recurra.training.signals import StopRequest
from recurra.training.stage import Batches, Scores, Stage

log = logging.getLogger(__name__)


class DivergedError(RunError):
    """The loss or the weights stopped being finite."""


@dataclass
class Progress:
    """Where a run stands. Stored in checkpoints: a new field needs a default."""

    stage: int = 0
    earlier_steps: int = 0  # In the stages before this one.
    step: int = 0  # In this stage.
    epoch: int = 0
    batch: int = 0  # In this epoch.
    losses: list[float] = field(default_factory=list)  # Since the last record.
    best: Scores | None = None
    stale_epochs: int = 0

    @property
    def steps(self) -> int:
        return self.earlier_steps + self.step


class Trainer:
    """Trains `model` through `stages`, from the newest checkpoint if there is one.

    It runs on the model's device. It leaves the last stage's best weights in the model and `weights_file`.
    """

    def __init__(
        self,
        model: nn.Module,
        stages: Sequence[Stage],
        *,
        checkpoints: Checkpoints,
        journal: Journal,
        weights_file: Path,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.model, self.stages = model, stages
        self.device = devices.device_of(model)
        self.checkpoints, self.journal, self.weights_file = checkpoints, journal, weights_file
        self.callbacks = callbacks
        self.planned_steps = 0  # Of the present stage.
        self.batch: Any = None  # The latest, on the device.
        self.progress = Progress()
        self._best_weights: storage.Weights | None = None
        self._carried: Any = None
        self._unread_losses: list[Tensor] = []  # Left on the device: reading one would wait for it.
        self._stop = StopRequest()
        self._started = self._saved_at = time.monotonic()
        self._saved_step = 0

    @property
    def stage(self) -> Stage:
        return self.stages[self.progress.stage]

    @property
    def seconds(self) -> float:
        """Time spent on the run, over all the processes that carried it this far."""
        return time.monotonic() - self._started

    def run(self) -> Progress:
        saved = self.checkpoints.load()
        self.journal.rewind(saved["journal_bytes"] if saved else 0)
        with self._stop:
            if saved:
                self._restore(saved)
            else:
                self._begin(Progress())
            self._train_stage()
            for index in range(self.progress.stage + 1, len(self.stages)):
                self._begin(Progress(stage=index, earlier_steps=self.progress.steps))
                self._train_stage()
        return self.progress

    def record(self, split: str, scores: Scores) -> None:
        at = self.progress
        record = {"seconds": round(self.seconds, 3), "stage": self.stage.name, "step": at.steps}
        record |= {"epoch": at.epoch + (at.batch > 0), "split": split, **scores}
        self.journal.append(record)
        for callback in self.callbacks:
            callback.record(self, record)

    def close(self) -> None:
        """Tell every callback that no more records will come."""
        with ExitStack() as stack:
            for callback in reversed(self.callbacks):
                stack.callback(callback.end, self)

    def _begin(self, progress: Progress) -> None:
        self.progress, self._best_weights, self._carried = progress, None, None
        self._build()
        self.stage.prepare()
        self._save()

    def _build(self) -> None:
        self.objective = self.stage.build().to(self.device)
        self.model.to(self.device)  # With any parts that the stage has added.
        self.optimiser = None if self.stage.batches is None else self.stage.optimiser(self.objective)

    def _train_stage(self) -> None:
        at, config = self.progress, self.stage.config
        steps = config.epochs * len(self.stage.batches or ())
        self.planned_steps = min(steps, config.max_steps or steps)
        for callback in self.callbacks:
            callback.begin(self)
        try:
            if self.stage.batches is not None and self.optimiser is not None:
                self._descend(self.stage.batches, self.optimiser, steps)
            if self._saved_step != at.step:
                self._save()
            # After the checkpoint, so that a run that is later extended never sees these extra records.
            if at.losses:
                self._record_loss(learning_rate(config, at.step - 1, max(steps, at.step)))
            if at.batch or at.best is None:
                self._validate()
        except DivergedError:
            self._publish()
            raise
        self._publish()
        assert self._best_weights is not None
        self.model.load_state_dict(self._best_weights)

    def _descend(self, batches: Batches, optimiser: torch.optim.Optimizer, steps: int) -> None:
        at, config, objective = self.progress, self.stage.config, self.objective
        epoch_steps = len(batches)
        weights = [weight for group in optimiser.param_groups for weight in group["params"]]
        before_step, after_backward, after_step = (
            overridden(self.callbacks, name) for name in ("before_step", "after_backward", "after_step")
        )

        for batch in self._remaining(batches):
            rate = learning_rate(config, at.step, steps)
            for group in optimiser.param_groups:
                group["lr"] = rate * group.get("lr_scale", 1.0)
            for weight in weights:
                weight.grad = None
            self.batch = devices.send(batch, self.device)
            for hook in before_step:
                hook(self)
            loss, carried = objective(self.batch, self._carried)
            loss.backward()
            for hook in after_backward:
                hook(self)
            if config.clip_norm is not None:
                nn.utils.clip_grad_norm_(weights, config.clip_norm, foreach=True)
            optimiser.step()

            self._carried = devices.map_tensors(Tensor.detach, carried)
            self._unread_losses.append(loss.detach())
            at.step += 1
            at.batch += 1
            for hook in after_step:
                hook(self)
            if at.step % config.log_every == 0 or at.batch == epoch_steps:
                self._record_loss(rate)
            if at.batch == epoch_steps:
                self._validate()
                at.epoch, at.batch, self._carried = at.epoch + 1, 0, None
            if self._checkpoint_due():
                self._save()

    def _remaining(self, batches: Batches) -> Iterator[Any]:
        at, config = self.progress, self.stage.config
        max_steps, patience = config.max_steps or math.inf, config.patience or math.inf
        for epoch in range(at.epoch, config.epochs):
            if at.step >= max_steps or at.stale_epochs >= patience:
                return
            self._set_training(True)
            for batch in batches.epoch(epoch, at.batch):
                yield batch
                if at.step >= max_steps:
                    return

    def _set_training(self, mode: bool) -> None:
        self.model.train(mode)
        self.objective.train(mode)

    def _validate(self) -> None:
        at, metric = self.progress, self.stage.metric
        self._check_weights()
        self._set_training(False)
        with torch.no_grad():
            scores = self.stage.validate()
        self._require(math.isfinite(scores[metric.name]), f"the validation {metric.name} was not finite")
        self.record("valid", scores)
        gain = math.inf if at.best is None else metric.gain(scores, at.best)
        at.stale_epochs = 0 if gain > 0 else at.stale_epochs + 1
        if gain >= 0:  # A tie goes to the weights that have trained longer.
            at.best, self._best_weights = scores, storage.snapshot(self.model.state_dict())
        with torch.no_grad():
            for callback in self.callbacks:
                callback.after_validation(self, scores)

    def _record_loss(self, rate: float) -> None:
        self._read_losses()
        losses = self.progress.losses
        self.record("train", {"loss": math.fsum(losses) / len(losses), "lr": rate})
        losses.clear()

    def _read_losses(self) -> None:
        if self._unread_losses:
            losses = torch.stack(self._unread_losses).flatten().tolist()
            self._unread_losses.clear()
            for index, loss in enumerate(losses):
                self._require(math.isfinite(loss), f"the loss was {loss}", steps_ago=len(losses) - 1 - index)
            self.progress.losses += losses

    def _check_weights(self) -> None:
        weights = {*self.model.parameters(), *self.objective.parameters()}
        self._require(all(weight.isfinite().all() for weight in weights), "the weights were not finite")

    def _require(self, healthy: bool, fault: str, steps_ago: int = 0) -> None:
        if not healthy:
            raise DivergedError(f"training diverged: {fault} at step {self.progress.steps - steps_ago}")

    def _checkpoint_due(self) -> bool:
        config = self.stage.config
        return (
            self._stop.received is not None
            or (config.checkpoint_every is not None and self.progress.step % config.checkpoint_every == 0)
            or time.monotonic() - self._saved_at >= config.checkpoint_seconds
        )

    def _save(self) -> None:
        self._read_losses()
        self._check_weights()
        process = {
            "random": randomness.capture(self.device),
            "carried": self._carried,
            "threads": torch.get_num_threads(),
        }
        self.checkpoints.save(
            {
                "progress": asdict(self.progress),
                "seconds": self.seconds,
                "journal_bytes": self.journal.sync(),
                "model": self.model.state_dict(),
                "objective": self.objective.state_dict(),
                "optimiser": None if self.optimiser is None else self.optimiser.state_dict(),
                "best": self._best_weights,
                "processes": [process],
            }
        )
        self._publish()
        self._saved_at, self._saved_step = time.monotonic(), self.progress.step
        if self._stop.received is not None:
            raise RunError(f"stopped by {self._stop.received.name} and saved at step {self.progress.steps}")

    def _restore(self, saved: dict[str, Any]) -> None:
        self.progress = Progress(**saved["progress"])
        for stage in self.stages[: self.progress.stage]:
            stage.build()
        self._build()
        self.model.load_state_dict(saved["model"])
        self.objective.load_state_dict(saved["objective"])
        if self.optimiser is not None:
            self.optimiser.load_state_dict(saved["optimiser"])
        (process,) = saved["processes"]
        randomness.restore(process["random"], self.device)
        self._best_weights, self._carried = saved["best"], devices.send(process["carried"], self.device)
        self._started -= saved["seconds"]
        self._saved_step = self.progress.step
        if process["threads"] != torch.get_num_threads():
            log.warning("The run had %d threads; another number rounds sums differently.", process["threads"])

    def _publish(self) -> None:
        if self._best_weights is not None and self.progress.stage == len(self.stages) - 1:
            storage.write_weights(self.weights_file, self._best_weights)
