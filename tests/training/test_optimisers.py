import re

import pytest
import torch
from torch import nn
from torch.nn import functional

import recurra
from recurra.training import TrainConfig
from recurra.training.config import OPTIMISERS
from recurra.training.optimisers import make_optimiser
from recurra.training.regularisers import round_stochastically
from tests.fitting import assert_resumes_exactly, assert_same_weights, fit, network, table

pytestmark = pytest.mark.usefixtures("no_report")

ONE_STEP = {"epochs": 1, "batch_size": 22, "schedule": "constant", "warmup": 0, "clip_norm": None}
PLAIN_SGD = ONE_STEP | {"optimiser": "sgd", "momentum": 0, "lr": 0.1}


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd", "rprop"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_weight_decay_spares_biases(name, dtype):
    layer = nn.Linear(2, 2, dtype=dtype)
    matrices, biases = make_optimiser(layer, TrainConfig(optimiser=name, weight_decay=0.5)).param_groups
    assert matrices["param_names"] == ["weight"]
    assert matrices.get("weight_decay", 2 * matrices["l2"]) == 0.5
    assert biases.get("weight_decay", 0) == biases["l2"] == 0


@pytest.mark.parametrize("name", OPTIMISERS)
def test_every_optimiser_learns_and_resumes_exactly(name, tmp_path):
    lr = {"adadelta": 3.0, "lbfgs": 1.0}.get(name, 0.05)
    options = {"max_iter": 2} if name == "lbfgs" else {}
    run = assert_resumes_exactly(tmp_path, lambda: network(0.1), optimiser=name, lr=lr, options=options)
    inputs, targets = table(9, seed=1)
    assert run.result["valid"]["loss"] < functional.mse_loss(network()(inputs), targets)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_lbfgs_solves_ridge_regression(tmp_path, accumulate):
    inputs, targets = (each.double() for each in table(22))
    model = nn.Linear(3, 1, bias=False).double()
    settings = {"batch_size": 8 if accumulate == 3 else 22, "accumulate": accumulate, "lr": 1, "epochs": 1}
    fit(tmp_path, model, [(inputs, targets)] * 2, optimiser="L-BFGS", weight_decay=0.2, **settings)
    exact = torch.linalg.solve(inputs.T @ inputs / 22 + 0.1 * torch.eye(3), inputs.T @ targets / 22)
    torch.testing.assert_close(model.weight.T, exact, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["adamw", "sgd", "adagrad"])
def test_sparse_embeddings_train(name, tmp_path):
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(7, 3, sparse=True), nn.Linear(3, 1))

    data = [(torch.arange(22) % 6, table(22)[1])] * 2
    with torch.sparse.check_sparse_tensor_invariants():
        run = assert_resumes_exactly(tmp_path, model, data=data, optimiser=name, clip_value=0.5, l2=0.01)
    assert (run.model[0].weight != model()[0].weight).any(dim=1).tolist() == [True] * 6 + [False]


def test_an_update_equals_torchs_with_groups_penalties_and_both_clips(tmp_path):
    groups = [
        {"match": "0.bias", "freeze": True},
        {"match": "3", "lr_scale": 0.5, "l1": 0.3, "max_norm": 0.2},
    ]
    run = fit(tmp_path, **PLAIN_SGD | {"groups": groups, "l2": 0.1, "clip_value": 0.4, "clip_norm": 0.5})

    model, (inputs, targets) = network(), table(22)
    model[0].bias.requires_grad_(False)
    penalty = 0.1 * (model[0].weight.square().sum() + model[3].weight.square().sum())
    loss = functional.mse_loss(model(inputs), targets) + penalty + 0.3 * model[3].weight.abs().sum()
    loss.backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.4)
    assert nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
    torch.optim.SGD([{"params": model[0].weight}, {"params": model[3].parameters(), "lr": 0.05}], 0.1).step()
    model[3].weight.data *= 0.2 / model[3].weight.norm()
    assert_same_weights(run.model, model)
    assert run.metrics[0]["loss"] == pytest.approx(loss.item())


def test_a_group_has_its_own_optimiser_and_options():
    groups = [{"match": "0", "options": {"nesterov": "true"}}, {"match": "3.weight", "optimiser": "rmsprop"}]
    config = TrainConfig(optimiser="SGD", groups=groups)
    rmsprop, sgd = make_optimiser(network(), config).members
    assert isinstance(rmsprop, torch.optim.RMSprop)
    nesterov = {group["param_names"][0]: group["nesterov"] for group in sgd.param_groups}
    assert nesterov == {"3.bias": False, "0.weight": True}


def test_accumulated_batches_equal_one_large_batch(tmp_path):
    whole = fit(tmp_path / "whole", **PLAIN_SGD)
    pieces = fit(tmp_path / "pieces", **PLAIN_SGD | {"batch_size": 6, "accumulate": 4})  # 6, 6, 5 and 5 rows.
    assert pieces.result["steps"] == 1
    assert_same_weights(pieces.model, whole.model)
    assert assert_resumes_exactly(tmp_path / "k", network, batch_size=3, accumulate=3).result["steps"] == 6


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_computes_in_it_and_resumes_exactly(precision, tmp_path):
    seen = set()

    def loss(output, target):
        seen.add(output.dtype)
        return functional.mse_loss(output, target)

    run = assert_resumes_exactly(tmp_path, network, loss=loss, precision=precision, epochs=12, kills=(4, 15))
    assert seen == {precision, torch.float32}
    assert run.model[0].weight.dtype == torch.float32
    assert run.result["valid"]["loss"] < 0.7 * run.metrics[0]["loss"]


def test_loss_scaling_saves_small_gradients_and_skips_overflows(tmp_path):
    def scaled(factor):
        return lambda output, target: factor * functional.mse_loss(output, target)

    settings = PLAIN_SGD | {"lr": 1e7, "loss": scaled(1e-8)}  # These gradients are zero in float16.
    full, half = (fit(tmp_path / name, precision=name, **settings) for name in ("float32", "float16"))
    assert_same_weights(half.model, full.model, atol=2e-3, rtol=0)
    overflowed = fit(tmp_path / "large", precision="float16", loss=scaled(1e3), **PLAIN_SGD)
    assert_same_weights(overflowed.model, network(), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("value", "bits", "ends"), [(1.1, 1, [1, 1.5]), (-0.0151, 3, [-16 / 1024, -15 / 1024])]
)
def test_stochastic_rounding_is_unbiased(dtype, value, bits, ends):
    weight = torch.full((200_000,), value, dtype=dtype)
    exact = weight[0].item()
    round_stochastically(weight, bits, torch.Generator().manual_seed(0))
    assert weight.unique().tolist() == ends
    four_standard_errors = 4 * weight.double().std() / len(weight) ** 0.5
    assert abs(weight.double().mean() - exact) < four_standard_errors


def test_stochastic_rounding_keeps_what_it_can_hold():
    weight = torch.tensor([0.0, 1.5, -0.75, torch.inf, torch.nan, -torch.nan]).repeat(100)
    rounded = weight.clone()
    round_stochastically(rounded, 1, torch.Generator())
    torch.testing.assert_close(rounded, weight, atol=0, rtol=0, equal_nan=True)


def test_a_run_rounds_its_weights_and_resumes_exactly(tmp_path):
    run = assert_resumes_exactly(tmp_path, network, rounding=4)
    assert all((weight.frexp().mantissa * 32).frac().eq(0).all() for weight in run.model.parameters())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimiser": "adamv"}, "Did you mean adam"),
        ({"options": {"amsgrd": True}}, "Did you mean amsgrad?"),
        ({"options": {"lr": 1}}, "Set train.lr"),
        ({"options": {"eps": -1}}, "adamw refuses its settings"),
        ({"options": {"amsgrad": "maybe"}}, "adamw refuses its settings"),
        ({"optimiser": "lbfgs", "options": {"line_search_fn": "wolfe"}}, "lbfgs refuses its settings"),
        ({"groups": [{"match": "encoder"}]}, "'encoder' names no weight. Choose from: 0, 3."),
        ({"groups": [{"match": "*", "freeze": True}]}, "no weights to train"),
        ({"optimiser": "lbfgs", "clip_norm": 1}, "L-BFGS needs exact gradients"),
        ({"optimiser": "lbfgs", "groups": [{"match": "0", "lr_scale": 2}]}, "can only freeze"),
    ],
)
def test_wrong_settings_are_explained(settings, message, tmp_path):
    with pytest.raises(recurra.InputError, match=re.escape(message)):
        fit(tmp_path, **settings)
