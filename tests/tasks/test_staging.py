"""Growth, pretraining and the regularisers, as recipes turn them on."""

import shutil

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import recurra
from recurra.data.batches import ShuffledBatches
from recurra.models.backbone import BackboneConfig
from recurra.models.tagger import SequenceTagger
from recurra.nn import norm_stabiliser, soft_orthogonality
from recurra.tasks import closed_form
from recurra.tasks.base import PlainStage
from recurra.tasks.staging import backbone_stages
from recurra.training import Metric, Outcome, TrainConfig
from tests.fitting import KillAt, Killed, outcome

pytestmark = pytest.mark.usefixtures("no_report")

PENALTIES = {"orthogonality": 0.01, "norm_stabiliser": 0.1}
STAGED = {
    "growth": {"cell": "ms_lmn", "grow_every": 1, "refit_readout": True, "options": {"num_modules": 3}},
    "laes": {"cell": "lmn", "pretrain": "laes", "options": {"detach": 0.3}},
    "unrolled": {"cell": "lmn", "pretrain": "unrolled", "pretrain_epochs": 1, "pretrain_window": 2},
}
NAMES = {
    "growth": ["module-1", "module-2", "train"],
    "laes": ["laes", "train"],
    "unrolled": ["unrolled", "train"],
}


def assert_stages_resume(name, overrides, folder):
    """Killed in the first epoch, in the second, and in the last."""
    overrides = overrides | {"model": STAGED[name] | PENALTIES, "train.checkpoint_every": 2}
    whole = recurra.train("digits", overrides, out=folder / "whole", progress=False)
    steps = whole.result["steps"]
    epoch = next(record["step"] for record in whole.metrics if record["split"] == "valid" and record["step"])
    with pytest.raises(Killed):
        recurra.train("digits", overrides, out=folder / "killed", progress=False, callbacks=[KillAt(epoch)])
    for step in (epoch + 3, steps - 1):
        with pytest.raises(Killed):
            recurra.resume(folder / "killed", progress=False, callbacks=[KillAt(step)])
    recurra.resume(folder / "killed", progress=False)
    assert outcome(folder / "killed") == outcome(folder / "whole")
    return whole


@pytest.mark.parametrize("name", STAGED)
def test_stages_resume_exactly_and_load_from_the_weights_alone(name, tiny, tmp_path):
    run = assert_stages_resume(name, tiny, tmp_path)
    assert list(dict.fromkeys(record["stage"] for record in run.metrics)) == NAMES[name]
    (shipped := tmp_path / "shipped").mkdir()
    for file in ("model.safetensors", "model.json"):
        shutil.copy(run.path / file, shipped)
    assert recurra.load(shipped).evaluate() == run.result["test"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"grow_every": 1}, "the gru cell cannot grow. Set model.cell=ms_lmn"),
        ({"pretrain": "laes"}, "Set model.cell to elman or lmn"),
        ({"cell": "elman", "pretrain": "unrolled"}, "cannot start the elman cell"),
        ({"cell": "lmn", "pretrain": "laes", "options": {"memory_size": 3}}, "Leave out options.memory_size"),
        ({"refit_readout": True}, "follows growth or pretraining"),
        ({"cell": "min_gru", "orthogonality": 1}, "no recurrent matrix"),
    ],
)
def test_unsuitable_settings_are_refused_before_training(model, message, tiny, tmp_path):
    with pytest.raises(recurra.InputError, match=message):
        recurra.train("digits", tiny | {"model": model}, out=tmp_path / "run", progress=False)
    assert not (tmp_path / "run").exists()


class Tagging(nn.Module):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch, carried):
        xs, targets, lengths = batch
        outputs = self.model(xs.transpose(0, 1), lengths)[0].transpose(0, 1)
        inside = torch.arange(xs.shape[1]) < lengths[:, None]
        return Outcome(self.loss(outputs[inside], targets[inside]))


def tagging(loss, targets, **model):
    config = BackboneConfig(**{"cell": "elman", "hidden_size": 4} | model)
    network = SequenceTagger(config.build(2), outputs=3)
    network.backbone.backend = "eager"
    data = [torch.randn(10, 6, 2), targets, torch.randint(1, 7, (10,))]
    batches = ShuffledBatches(data, 4, seed=0)
    return PlainStage("train", TrainConfig(), Metric("loss"), batches, Tagging(network, loss), dict), config


@pytest.mark.parametrize("kind", ["squares", "classes"])
def test_the_readout_is_fitted_to_the_targets_behind_the_loss(kind):
    torch.manual_seed(0)
    labels, values = torch.randint(3, (10, 6)), 5 * torch.randn(10, 6, 3)
    if kind == "classes":
        (stage, _), wanted = tagging(functional.cross_entropy, labels), 3 * functional.one_hot(labels) - 1.0
    else:
        (stage, _), wanted = tagging(functional.mse_loss, values), values
    network, (xs, _, lengths) = stage.objective.model, stage.batches.tensors
    closed_form.fit_readout(stage, network.readout)
    inside = torch.arange(6) < lengths[:, None]
    features = network.backbone(xs.transpose(0, 1))[0].transpose(0, 1)[inside]
    padded = functional.pad(features, (0, 1), value=1)
    best = padded @ torch.linalg.lstsq(padded, wanted[inside]).solution
    assert_close(network.readout(features), best, atol=0.01, rtol=0)


def test_a_ctc_readout_is_left_as_it_is(caplog):
    def ctc(outputs, _):
        return functional.ctc_loss(outputs.log_softmax(1), torch.tensor([1, 2]), [len(outputs)], [2])

    torch.manual_seed(0)
    stage, _ = tagging(ctc, torch.zeros(10, 6))
    readout = stage.objective.model.readout
    before = readout.weight.clone()
    closed_form.fit_readout(stage, readout)
    assert torch.equal(readout.weight, before) and "no targets" in caplog.text


def test_a_silent_network_keeps_the_readout_that_its_gradients_need():
    torch.manual_seed(0)
    stage, _ = tagging(functional.mse_loss, torch.randn(10, 6, 3))
    stage.batches.tensors[0].zero_()
    closed_form.fit_readout(stage, stage.objective.model.readout)
    assert stage.objective.model.readout.weight.all()


def test_the_sample_of_inputs_is_bounded(monkeypatch):
    stage, _ = tagging(functional.mse_loss, torch.zeros(10, 6, 3))
    monkeypatch.setattr(closed_form, "MAX_VALUES", 6 * 5 * 4)
    seen = closed_form.backbone_inputs(stage, stage.objective.model.backbone, width=4)
    assert [len(lengths) for _, lengths in seen] == [4, 3]


def test_penalties_are_added_in_training_alone():
    torch.manual_seed(0)
    stage, config = tagging(functional.mse_loss, torch.randn(10, 6, 3), cell="lmn", **PENALTIES)
    network, batch = stage.objective.model, next(stage.batches.epoch(0))
    bare = stage.objective(batch, None).loss
    states = network.backbone(batch[0].transpose(0, 1), lengths=batch[2])[0]
    penalty = 0.01 * soft_orthogonality(network) + 0.1 * norm_stabiliser(states, batch[2])
    objective = backbone_stages(stage, network, config)[0].build()
    assert_close(objective(batch, None).loss, bare + penalty)
    assert objective.eval()(batch, None).loss == bare
