import json
import math
import os

import pytest
import torch

from recurra import InputError
from recurra.training import storage
from recurra.training.checkpoints import MANIFEST, STATE, TENSORS, Checkpoints


def test_nested_state_comes_back_with_its_types(tmp_path):
    plain = {"keys": {0: (1, [2.5, None]), "0": True}, "$tensor": "text", "limits": [-math.inf, 0.1 + 0.2]}
    matrix = torch.arange(6.0).view(2, 3)
    tensors = [matrix, matrix.T, matrix[0], matrix.bfloat16(), torch.tensor(3), torch.empty(0), matrix > 2]
    Checkpoints(tmp_path).save({"plain": plain, "tensors": tensors})
    loaded = Checkpoints(tmp_path).load()
    assert repr(loaded["plain"]) == repr(plain)
    torch.testing.assert_close(loaded["tensors"], tensors, rtol=0, atol=0)


def test_a_weight_shared_by_model_and_objective_is_stored_once():
    weight = torch.ones(3)
    assert len(storage.pack({"model": weight, "objective": weight.detach()})[1]) == 1


@pytest.mark.parametrize("value", [object(), {1}])
def test_what_would_not_come_back_is_refused(value):
    with pytest.raises(TypeError, match="at /carried/0"):
        storage.pack({"carried": [value]})


def test_json_for_other_programs_is_strict():
    assert storage.to_json({"loss": math.nan, "top": [math.inf, 1.5]}) == '{"loss": null, "top": [null, 1.5]}'


def test_changed_weights_fail_their_checksum(tmp_path):
    path = tmp_path / "model.safetensors"
    storage.write_weights(path, {"weight": torch.ones(4)})
    assert storage.read_weights(path)["weight"].tolist() == [1, 1, 1, 1]
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    with pytest.raises(ValueError, match="checksum"):
        storage.read_weights(path)


def saved(folder, *steps):
    checkpoints = Checkpoints(folder)
    for step in steps:
        checkpoints.save({"step": step, "weight": torch.ones(4)})
    return checkpoints


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_newest_two_are_kept(tmp_path):
    saved(tmp_path, 10, 20, 30)
    assert names(tmp_path) == ["000001", "000002"]
    assert Checkpoints(tmp_path).load()["step"] == 30


@pytest.mark.parametrize("name", [MANIFEST, STATE, TENSORS])
@pytest.mark.parametrize("damage", ["missing", "cut", "flipped"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, caplog, name, damage):
    saved(tmp_path, 10, 20)
    file = tmp_path / "000001" / name
    content = file.read_bytes()
    file.unlink()
    if damage != "missing":
        file.write_bytes(
            content[:-12] + (b"" if damage == "cut" else bytes([content[-12] ^ 1]) + content[-11:])
        )

    checkpoints = Checkpoints(tmp_path)
    assert checkpoints.load()["step"] == 10
    assert "000001 is damaged" in caplog.text
    checkpoints.save({"step": 30})
    assert names(tmp_path) == ["000000", "000002"]


def test_damage_to_all_is_no_silent_restart(tmp_path):
    saved(tmp_path, 10)
    (tmp_path / "000000" / STATE).unlink()
    with pytest.raises(InputError, match="every checkpoint"):
        Checkpoints(tmp_path).load()


def test_a_newer_format_is_refused_not_skipped(tmp_path):
    saved(tmp_path, 10, 20)
    (tmp_path / "000001" / MANIFEST).write_text(json.dumps({"format": storage.FORMAT + 1}))
    with pytest.raises(InputError, match="Upgrade recurra"):
        Checkpoints(tmp_path).load()


@pytest.mark.parametrize("good_syncs", range(7))
def test_a_disk_that_fills_at_any_point_loses_nothing(tmp_path, monkeypatch, good_syncs):
    checkpoints, allowed = saved(tmp_path, 10, 20), iter(range(good_syncs))

    def fsync(_):
        if next(allowed, None) is None:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        checkpoints.save({"step": 30})
    assert names(tmp_path)[:2] == ["000000", "000001"]
    assert Checkpoints(tmp_path).load()["step"] == (30 if good_syncs == 6 else 20)
