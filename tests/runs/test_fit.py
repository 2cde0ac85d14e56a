import multiprocessing
import re
import shutil
import signal
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
import torch
from pandas import DataFrame
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import recurra
from recurra import InputError, RunError
from tests.fitting import (
    Augmented,
    KillAt,
    Killed,
    assert_resumes_exactly,
    assert_same_weights,
    fit,
    network,
    outcome,
    table,
)

quick = pytest.mark.usefixtures("no_report")


def test_fit_load_and_predict(tmp_path):
    model, (inputs, targets) = network(), table(9, seed=2)
    metrics = {"close": lambda output, target: ((output - target).abs() < 1).float().mean()}
    settings = {"epochs": 20, "metrics": metrics, "select": "close", "maximise": True}
    run = fit(tmp_path / "run", model, test_data=TensorDataset(inputs, targets), **settings)
    assert run.model is model and not model.training
    assert run.result["valid"]["close"] == max(record.get("close", 0) for record in run.metrics[:-1])
    assert run.result["test"]["loss"] == pytest.approx(functional.mse_loss(model(inputs), targets).item())
    assert "close" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")

    test_loss = run.result["test"]["loss"]
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    loaded = recurra.load(moved, model=network(), loss=nn.MSELoss())
    torch.testing.assert_close(loaded.predict(inputs.double().numpy()), model(inputs))
    assert loaded.evaluate((inputs, targets)) == {"loss": test_loss}
    with pytest.raises(InputError, match=r"recurra\.load\(run, model=model\)"):
        recurra.load(moved)
    with pytest.raises(InputError, match="resume=True"):
        recurra.resume(moved, "train.epochs=30")


@quick
def test_random_augmentation_resumes_exactly_whatever_the_workers(tmp_path):
    settings = {"data": (Augmented(22), Augmented(9, seed=1))}
    assert_resumes_exactly(tmp_path / "none", lambda: network(0.2), kills=(1, 3, 4, 6), **settings)
    assert_resumes_exactly(tmp_path / "two", lambda: network(0.2), workers=2, **settings)
    assert outcome(tmp_path / "two" / "whole") == outcome(tmp_path / "none" / "whole")


@quick
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker cannot tell who sent a signal")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_workers_too_saves_and_names_the_way_on(number, tmp_path):
    others = set(multiprocessing.active_children())

    class SignalAll(recurra.Callback):
        def before_step(self, trainer):
            if trainer.progress.step == 1:
                (worker,) = set(multiprocessing.active_children()) - others
                signal.raise_signal(number)
                subprocess.run(["sh", "-c", f"kill -{number:d} {worker.pid}"], check=True)
                worker.join(0.1)
                assert worker.is_alive()

    with pytest.raises(RunError, match=r"saved at step 2. Continue with: recurra.fit\(.*resume=True"):
        fit(tmp_path, data=(Augmented(40), table(9)), workers=1, callbacks=[SignalAll()])


@quick
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "float16", "epochs": 4, "accumulate": 2},
        {"precision": "bfloat16", "rounding": 7, "optimiser": "muon", "l1": 0.01, "max_norm": 1},
        {"optimiser": "lbfgs", "data": (Augmented(22), Augmented(9)), "workers": 1},
    ],
    ids=["float16", "bfloat16", "lbfgs"],
)
def test_a_gpu_resumes_exactly(settings, tmp_path):
    run = assert_resumes_exactly(tmp_path, lambda: network(0.2), device="auto", **settings)
    assert run.model[0].weight.is_cuda
    assert run.predict(table(3)[0]).is_cpu


State = namedtuple("State", "hidden extra")


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.seen = nn.LSTM(1, 2, batch_first=True), []

    def forward(self, inputs, state):
        if self.training:
            self.seen.append(state)
        outputs, pair = self.lstm(inputs, state and state["lstm"].hidden)
        return outputs[..., :1], {"lstm": State(pair, [inputs.sum()])}


@quick
def test_truncation_carries_detaches_resets_and_checkpoints_nested_state(tmp_path):
    inputs = torch.linspace(-1, 1, 42).view(6, 7, 1).sin()
    settings = {"data": [(inputs, inputs.roll(1, dims=1))] * 2, "truncate": 3, "batch_size": 3}
    run = assert_resumes_exactly(tmp_path, Stateful, kills=(3, 6, 9), **settings)
    assert [state is None for state in run.model.seen] == [True, False, False] * 4
    assert not any(state["lstm"].hidden[0].requires_grad for state in run.model.seen if state)
    torch.testing.assert_close(run.predict(inputs), run.model(inputs, None)[0])


@quick
def test_callbacks_see_each_moment_and_keep_their_state(tmp_path):
    class Diary(recurra.Callback):
        def __init__(self):
            self.calls, self.norms = [], []

        def begin(self, trainer):
            self.calls.append("begin")
            torch.rand(1)

        def before_step(self, trainer):
            self.calls.append("before")

        def after_backward(self, trainer):
            self.calls.append("backward")
            self.norms.append(trainer.model[0].weight.grad.norm().item())

        def after_step(self, trainer):
            self.calls.append("step")

        def record(self, trainer, record):
            self.calls.append(record["split"])

        def after_validation(self, trainer, scores):
            trainer.record("extra", {"norms": torch.tensor(self.norms).sum()})

        def end(self, trainer):
            self.calls.append("end")

        def state_dict(self):
            return {"norms": self.norms}

        def load_state_dict(self, state):
            self.norms = state["norms"]

    diary = Diary()
    fit(tmp_path / "one", callbacks=[diary], epochs=1, batch_size=22)
    assert diary.calls == ["begin", "before", "backward", "step", "train", "valid", "extra", "end"]
    assert_resumes_exactly(tmp_path, lambda: network(0.2), callbacks=lambda: [Diary()])


@quick
def test_a_run_is_never_overwritten_but_reopens_and_extends(tmp_path, caplog):
    first = fit(tmp_path, schedule="constant")
    with pytest.raises(InputError, match="resume=True"):
        fit(tmp_path)
    assert_same_weights(fit(tmp_path, schedule="constant", resume=True).model, first.model, atol=0, rtol=0)
    assert "nothing was trained" in caplog.text
    assert fit(tmp_path, schedule="constant", resume=True, epochs=3).result["steps"] == 9


@quick
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": (Augmented(22, seed=5), Augmented(9))}, r"data has changed .*\(train\)"),
        ({"model": nn.Linear(3, 1)}, "not the one that began this run"),
        ({"batch_size": 4}, "train.batch_size cannot change"),
    ],
)
def test_resume_refuses_another_job(change, message, tmp_path):
    settings = {"data": (Augmented(22), Augmented(9)), "resume": True}
    fit(tmp_path, **settings)
    before = outcome(tmp_path)
    with pytest.raises(InputError, match=message):
        fit(tmp_path, **settings | change)
    assert outcome(tmp_path) == before


@quick
def test_a_nan_loss_keeps_good_weights_and_names_the_way_on(tmp_path):
    class Poison(recurra.Callback):
        def before_step(self, trainer):
            if trainer.progress.step == 4:
                trainer.batch[0].fill_(torch.nan)

    with pytest.raises(RunError, match=r"loss was nan at step 5.*resume=True, lr=\.\.\."):
        fit(tmp_path, callbacks=[Poison()])
    assert recurra.load(tmp_path, model=network()).predict(torch.ones(1, 3)).isfinite().all()


@quick
def test_dicts_a_collate_function_a_learned_loss_and_a_regulariser(tmp_path):
    class Model(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["values"]).mean(dim=1)

    class Loss(nn.Module):
        def __init__(self):
            super().__init__()
            self.offset = nn.Parameter(torch.zeros(()))

        def forward(self, output, batch):
            return (output + self.offset - batch["total"]).square().mean()

    def collate(rows):
        values = nn.utils.rnn.pad_sequence(rows, batch_first=True)[..., None]
        return {"values": values, "total": values.sum(dim=1)}

    ragged, loss = [torch.ones(length) for length in range(1, 7)], Loss()
    settings = {"collate": collate, "regulariser": lambda model: 100 + 0 * model.weight.sum()}
    run = fit(tmp_path, Model(1, 1), (ragged, ragged), loss, **settings)
    assert loss.offset > 0
    batch = collate(ragged * 3)
    torch.testing.assert_close(run.predict(batch), run.model(batch))
    with pytest.raises(InputError, match="pass it to evaluate"):
        run.predict(TensorDataset(batch["values"], batch["values"]))
    assert run.metrics[0]["loss"] > 100 > run.result["valid"]["loss"]


@quick
def test_a_group_freezes_weights_for_one_fit_only(tmp_path):
    model = network()
    model[3].bias.requires_grad_(False)
    fit(tmp_path, model, groups=[{"match": "0", "freeze": True}])
    assert_same_weights(model[0], network()[0])
    assert [weight.requires_grad for weight in model.parameters()] == [True, True, True, False]


class ShiftedLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(()))

    def forward(self, output, target):
        return functional.mse_loss(output + self.shift, target)


@quick
def test_a_learned_loss_is_kept_with_the_best_weights(tmp_path):
    inputs, targets = table(22)
    valid = inputs, targets  # Training drifts away from these, so the first epoch is the best.
    settings = {"data": ((inputs, targets + 50), valid), "test_data": valid, "epochs": 5, "resume": True}
    with pytest.raises(Killed):
        fit(tmp_path, loss=ShiftedLoss(), callbacks=[KillAt(15)], checkpoint_every=1, **settings)
    run = fit(tmp_path, loss=ShiftedLoss(), **settings)
    best = run.result["valid"]
    assert run.result["test"] == best != {"loss": run.metrics[-2]["loss"]}
    assert fit(tmp_path, loss=ShiftedLoss(), **settings).evaluate(valid) == best
    assert recurra.load(tmp_path, model=network(), loss=ShiftedLoss()).evaluate(valid) == best
    with pytest.raises(InputError, match="does not fit the loss"):
        recurra.load(tmp_path, model=network(), loss=nn.MSELoss())


class WithNotes(nn.Linear):
    def get_extra_state(self):
        return {"version": 1}


@quick
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": (DataLoader(Augmented(4)), Augmented(4))}, "Pass its `.dataset`"),
        ({"data": (iter([1]), Augmented(4))}, "training data is a list_iterator"),
        ({"data": (Augmented(4), [])}, "validation data has no examples"),
        ({"data": ((np.ones((4, 3)), np.ones(5)), Augmented(4))}, "have [4, 5] rows"),
        ({"loss": nn.MSELoss}, "such as nn.MSELoss()"),
        ({"loss": nn.MSELoss(reduction="none")}, "the loss returned the shape [8, 1]"),
        ({"model": nn.LazyLinear(1)}, "Call it on one batch first"),
        ({"metrics": {"step": functional.l1_loss}}, "another name"),
        ({"select": "accuracy", "maximise": True}, "Choose from: loss"),
        ({"select": "near", "metrics": {"near": functional.l1_loss}}, "Add maximise=True"),
        ({"data": (([[1.0]], [[2.0]]), Augmented(4))}, "a tuple, but not of arrays"),
        ({"data": (DataFrame({"a": [1.0]}), Augmented(4))}, "training data is a DataFrame"),
        ({"data": ((np.ones((1, 3)), np.array(["cat"])), Augmented(4))}, "not all numbers"),
        ({"model": nn.PReLU(init=torch.nan)}, "starts with weights that are NaN"),
        ({"callbacks": [recurra.Callback]}, "Pass an instance"),
        ({"metrics": [functional.l1_loss]}, "functions by name"),
        ({"device": "gpu"}, "Choose from: auto, cpu, cuda"),
        ({"model": WithNotes(3, 1)}, "_extra_state is a dict"),
        ({"epoch": 3}, "Did you mean train.epochs?"),
        ({"truncate": 2}, "inputs and targets must all be [batch, 3, ...]"),
    ],
)
def test_a_mistake_is_explained_and_leaves_the_folder_free(arguments, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        fit(tmp_path, **arguments)
    assert fit(tmp_path, max_steps=1).result["steps"] == 1
