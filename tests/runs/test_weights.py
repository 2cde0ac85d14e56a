import re

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import recurra
from recurra import InputError
from tests.fitting import KillAt, Killed, assert_same_weights, fit, network, outcome

pytestmark = pytest.mark.usefixtures("no_report")


def arrays(model, dtype="f4"):
    return {name: (weight + 1).numpy().astype(dtype) for name, weight in model.state_dict().items()}


@pytest.mark.parametrize(("save", "dtype"), [(np.savez, "f4"), (np.savez_compressed, ">f8")])
def test_numpy_archives_as_people_save_them(save, dtype, tmp_path):
    with (tmp_path / "weights.NPZ").open("wb") as file:
        save(file, **arrays(network(), dtype))
    model = network()
    recurra.load_weights(model, tmp_path / "weights.NPZ")
    torch.testing.assert_close(model[3].weight, network()[3].weight + 1)


def test_a_tied_weight_may_be_stored_once(tmp_path):
    first, second = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    for model in (first, second):
        model[1].weight = model[0].weight
    safetensors.torch.save_model(first, tmp_path / "tied.safetensors")
    recurra.load_weights(second, tmp_path / "tied.safetensors")
    assert_same_weights(first, second, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"3.bias": None}, "it lacks 3.bias"),
        ({"extra": np.ones(1)}, "the model has no extra"),
        ({"3.bias": np.ones(2)}, "shapes differ for 3.bias ([2], the model's [1])"),
        ({"3.bias": np.array([{}])}, "holds Python objects"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(change, message, tmp_path):
    stored = {name: array for name, array in (arrays(network()) | change).items() if array is not None}
    np.savez(tmp_path / "weights.npz", **stored)
    model = network()
    with pytest.raises(InputError, match=re.escape(message)):
        recurra.load_weights(model, tmp_path / "weights.npz")
    assert_same_weights(model, network(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.pt", "can run code"), ("a.npz", "without NumPy arrays"), ("a.safetensors", "cannot load")],
)
def test_a_pickle_is_never_opened(name, message, tmp_path):
    torch.save(network().state_dict(), tmp_path / name)
    with pytest.raises(InputError, match=f"{message}|does not fit"):
        recurra.load_weights(network(), tmp_path / name)


def test_a_recipe_starts_from_a_run(trained, tiny, tmp_path):
    overrides = tiny | {"train.init": trained.path, "train.max_steps": 1, "train.lr": 1e-9}
    assert_same_weights(recurra.train("digits", overrides, out=tmp_path / "run").model, trained.model)
    with pytest.raises(InputError, match="shapes differ"):
        recurra.train("digits", overrides | {"model.hidden_size": 9}, out=tmp_path / "wider")
    assert not (tmp_path / "wider").exists()


def test_the_first_weights_are_not_needed_to_resume(tmp_path):
    np.savez(start := tmp_path / "start.npz", **arrays(network()))
    fit(tmp_path / "whole", init=start)
    with pytest.raises(Killed):
        fit(tmp_path / "broken", init=start, callbacks=[KillAt(2)])
    start.unlink()
    fit(tmp_path / "broken", init=start, resume=True)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
