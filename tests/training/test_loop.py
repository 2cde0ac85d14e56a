"""The loop on a task with all that makes resuming hard: stages, growth, a teacher, noise, carried state."""

import copy
import random
import signal
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn

from recurra import RunError
from recurra.data.batches import ShuffledBatches
from recurra.training import Metric, Outcome, Stage, TrainConfig, Trainer, randomness, storage
from recurra.training.checkpoints import Checkpoints
from recurra.training.journal import Journal

XS = torch.linspace(-1, 1, 24).view(12, 2)
EPOCH_STEPS = 3


class Killed(BaseException):
    pass


class Objective(nn.Module):
    def __init__(self, model, on_step):
        super().__init__()
        self.model, self.on_step = model, on_step
        self.teacher = copy.deepcopy(model).requires_grad_(False)

    def forward(self, batch, carried):
        assert self.training
        (xs,) = batch
        memory = 0 if carried is None else carried["memory"][0]
        ys = self.model(xs + memory + torch.rand(1) * random.random() * np.random.randn())
        loss = (ys + xs).square().mean() + 0.1 * (ys - self.teacher(xs)).square().mean()
        return Outcome(loss * (self.on_step(carried) or 1), {"memory": (ys.tanh(), [xs])})


@dataclass
class Grow(Stage):
    model: nn.Sequential
    on_step: object
    scores: object = None
    prepared: list = field(default_factory=list)

    def build(self):
        self.model.append(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.2)))
        self.objective = Objective(self.model, self.on_step)
        return self.objective

    def prepare(self):
        self.prepared.append(self.name)
        nn.init.normal_(self.objective.teacher[0][0].weight)
        with torch.no_grad():
            self.model[0][0].bias += 0.1  # Would show if it ran twice.

    def validate(self):
        assert not self.model.training and not torch.is_grad_enabled()
        return {"error": next(self.scores) if self.scores else (self.model(XS) + XS).square().mean().item()}


def trainer(folder, on_step=lambda carried: None, plan=("first", "closed", "last"), scores=None, **settings):
    folder.mkdir(exist_ok=True)
    randomness.seed_all(0)
    config = TrainConfig(**{"epochs": 2, "lr": 0.05, "log_every": 2, "checkpoint_every": 1, **settings})
    model, batches = nn.Sequential(), ShuffledBatches([XS], 4, seed=0)
    stages = [
        Grow(name, config, Metric("error"), None if name == "closed" else batches, model, on_step, scores)
        for name in plan
    ]
    files = {"checkpoints": Checkpoints(folder / "checkpoints"), "journal": Journal(folder / "metrics")}
    return Trainer(model, stages, weights_file=folder / "weights", **files)


def outcome(folder):
    records = [record | {"time": 0, "seconds": 0} for record in Journal(folder / "metrics").read()]
    return (folder / "weights").read_bytes(), records


def at_step(step, action):
    steps = count(1)
    return lambda carried: action() if next(steps) == step else None


def kill():
    raise Killed


@pytest.mark.parametrize("settings", [{}, {"checkpoint_every": 5, "optimiser": "sgd"}], ids=str)
def test_a_kill_at_any_step_resumes_to_the_same_bits(tmp_path, settings):
    assert trainer(tmp_path / "whole", **settings).run().steps == 12
    for step in range(1, 13):
        with pytest.raises(Killed):
            trainer(tmp_path / str(step), at_step(step, kill), **settings).run()
        trainer(tmp_path / str(step), **settings).run()
        assert outcome(tmp_path / str(step)) == outcome(tmp_path / "whole"), step


def test_resuming_repeats_no_step_and_no_preparation(tmp_path):
    with pytest.raises(Killed):
        trainer(tmp_path, at_step(9, kill)).run()
    steps = []
    resumed = trainer(tmp_path, steps.append)
    resumed.run()
    assert len(steps) == 4
    assert not any(stage.prepared for stage in resumed.stages)


@pytest.mark.parametrize("max_steps", [1, 2, 3, 5])
def test_an_extended_run_equals_one_that_never_stopped(tmp_path, max_steps):
    trainer(tmp_path / "whole", plan=["only"], checkpoint_every=None).run()
    short = trainer(tmp_path / "parts", plan=["only"], checkpoint_every=None, max_steps=max_steps)
    assert short.run().steps == max_steps
    closing = [(record["split"], record["step"]) for record in short.journal.read()[-2:]]
    assert closing == [("train", max_steps), ("valid", max_steps)]
    trainer(tmp_path / "parts", plan=["only"], checkpoint_every=None).run()
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(tmp_path, number):
    handler = signal.getsignal(number)
    with pytest.raises(RunError, match=f"stopped by {number.name} and saved at step 5"):
        trainer(tmp_path, at_step(5, lambda: signal.raise_signal(number)), checkpoint_every=None).run()
    assert Checkpoints(tmp_path / "checkpoints").load()["progress"]["step"] == 5
    assert signal.getsignal(number) == handler


def test_checkpoints_are_also_written_by_time(tmp_path):
    with pytest.raises(Killed):
        trainer(tmp_path, at_step(3, kill), checkpoint_every=None, checkpoint_seconds=1e-9).run()
    assert Checkpoints(tmp_path / "checkpoints").load()["progress"]["step"] == 2


def test_state_is_carried_detached_and_reset_each_epoch(tmp_path):
    seen = []
    trainer(tmp_path, seen.append, plan=["only"]).run()
    assert [carried is None for carried in seen] == [True, False, False] * 2
    assert not any(carried["memory"][0].requires_grad for carried in seen if carried)


def test_patience_survives_a_kill_and_the_best_weights_win(tmp_path):
    settings = {"plan": ["only"], "epochs": 9, "patience": 3}
    with pytest.raises(Killed):
        trainer(tmp_path / "a", at_step(11, kill), scores=iter([5.0, 3.0, 4.0]), **settings).run()
    resumed = trainer(tmp_path / "a", scores=iter([3.5, 6.0, 1.0]), **settings)
    progress = resumed.run()
    assert (progress.epoch, progress.best) == (5, {"error": 3.0})

    second_epoch = trainer(tmp_path / "b", scores=iter([5.0, 3.0]), max_steps=2 * EPOCH_STEPS, **settings)
    second_epoch.run()
    for weights in (resumed.model.state_dict(), storage.read_weights(tmp_path / "a" / "weights")):
        torch.testing.assert_close(dict(weights), dict(second_epoch.model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("every", [1, None])
def test_a_nan_loss_stops_the_run_and_keeps_good_weights(tmp_path, every):
    with pytest.raises(RunError, match="the loss was nan at step 5"):
        trainer(tmp_path, at_step(5, lambda: float("nan")), plan=["only"], checkpoint_every=every).run()
    for weights in (
        Checkpoints(tmp_path / "checkpoints").load()["model"],
        storage.read_weights(tmp_path / "weights"),
    ):
        assert all(weight.isfinite().all() for weight in weights.values())


def test_nan_weights_behind_a_finite_loss_are_never_saved(tmp_path):
    def poison():
        run.model[0][0].weight.register_hook(lambda gradient: gradient * float("nan"))

    run = trainer(tmp_path, at_step(2, poison), plan=["only"])
    with pytest.raises(RunError, match="the weights were not finite at step 2"):
        run.run()
    assert Checkpoints(tmp_path / "checkpoints").load()["progress"]["step"] == 1


def test_the_loop_computes_what_a_bare_loop_does(tmp_path):
    settings = {"plan": ["only"], "epochs": 1, "schedule": "constant", "warmup": 0, "clip_norm": 0.1}
    ours = trainer(tmp_path, **settings)
    ours.run()

    (stage,) = trainer(tmp_path, **settings).stages
    objective, carried = stage.build(), None
    stage.prepare()
    optimiser = torch.optim.Adam(stage.model.parameters(), 0.05, fused=True)
    for batch in stage.batches.epoch(0):
        optimiser.zero_grad()
        loss, carried = objective(batch, carried)
        carried = {"memory": [carried["memory"][0].detach()]}
        loss.backward()
        nn.utils.clip_grad_norm_(stage.model.parameters(), 0.1)
        optimiser.step()
    # Batch norm cancels the bias before it, so Adam turns that gradient's rounding noise into whole steps.
    torch.testing.assert_close(ours.model[0][0].weight, stage.model[0][0].weight)


def test_a_group_freezes_weights_in_its_own_stage_only(tmp_path):
    run = trainer(tmp_path, plan=["first", "last"])
    first = run.stages[0]
    first.config = TrainConfig(epochs=1, groups=[{"match": "0.0", "freeze": True}])
    run.run()
    assert any(weight is run.model[0][0].weight for weight in run.optimiser.param_groups[0]["params"])
