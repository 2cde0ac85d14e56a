import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import recurra
from recurra import InputError, RunError
from recurra.runs.folder import RunFolder
from tests.fitting import outcome
from tests.samples import bars, write_idx_folder

pytestmark = pytest.mark.usefixtures("no_report")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def copied(trained, tmp_path):
    return Path(shutil.copytree(trained.path, tmp_path / "copy"))


def test_nothing_is_ever_overwritten(copied, tiny, tmp_path):
    before = contents(tmp_path)
    for out, message in {copied: "already holds a run", tiny["data.path"]: "is not empty"}.items():
        with pytest.raises(InputError, match=message):
            recurra.train("digits", tiny, out=out)
    assert contents(tmp_path) == before


def test_default_folders_are_numbered(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [recurra.train("digits", tiny | {"train.max_steps": 1}).path for _ in range(2)]
    assert paths == [Path("runs/digits"), Path("runs/digits-2")]


@pytest.mark.parametrize("out", ["file", "file/run"])
def test_a_folder_that_cannot_be_made_fails_before_training(tiny, tmp_path, capsys, out):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write to"):
        recurra.train("digits", tiny, out=tmp_path / out)
    assert capsys.readouterr().out == ""


def test_bad_data_leaves_no_folder(tmp_path):
    with pytest.raises(InputError, match="has no images"):
        recurra.train("smnist", {"data.path": tmp_path}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_seeds_differ(tiny, tmp_path):
    first, second = (recurra.train("digits", tiny | {"seed": s}, out=tmp_path / str(s)) for s in (0, 1))
    assert first.result["test"]["loss"] != second.result["test"]["loss"]


def test_a_run_has_one_writer(copied):
    with RunFolder(copied).locked(), pytest.raises(InputError, match="another process is writing"):
        recurra.resume(copied)


def test_resuming_a_finished_run_changes_nothing(copied):
    before = contents(copied)
    recurra.resume(copied)
    assert contents(copied) == before


def test_a_finished_run_can_be_extended(copied, trained):
    extended = recurra.resume(copied, "train.epochs=18")
    assert extended.result["steps"] == trained.result["steps"] * 1.5
    assert recurra.load(copied).recipe.train.epochs == 18
    assert [record["split"] for record in extended.metrics].count("test") == 1


def test_the_model_cannot_change_within_a_run(copied):
    with pytest.raises(
        InputError, match=r"model\.hidden_size cannot change.*began with model\.hidden_size=8"
    ):
        recurra.resume(copied, "model.hidden_size=9")
    recipe = copied / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("seed: 0", "seed: 1"))
    with pytest.raises(InputError, match="seed cannot change"):
        recurra.resume(copied)


def test_data_may_move_but_not_change(copied, tmp_path):
    changed = write_idx_folder(tmp_path / "changed", train=bars(60, seed=9))
    before = contents(copied)
    with pytest.raises(InputError, match=r"the data has changed .*\(train, valid\)"):
        recurra.resume(copied, {"data.path": changed})
    assert contents(copied) == before

    moved = write_idx_folder(tmp_path / "moved", gzipped=True)
    run = recurra.resume(copied, {"data.path": moved})
    assert run.evaluate() == run.result["test"]
    write_idx_folder(moved, test=bars(9), gzipped=True)
    with pytest.raises(InputError, match="test data has changed"):
        run.evaluate()


def test_damaged_weights_are_named_and_can_be_written_again(copied):
    weights = copied / "model.safetensors"
    good = weights.read_bytes()
    weights.write_bytes(good[:-7])
    with pytest.raises(InputError, match=r"cannot load .*model\.safetensors"):
        recurra.load(copied)
    weights.unlink()
    recurra.resume(copied)
    assert weights.read_bytes() == good


def test_loading_leaves_the_callers_generator_alone(trained):
    before = torch.get_rng_state()
    recurra.load(trained.path)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_full_disk_is_named_with_the_way_on(tiny, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"No space left.*resume '.*my run'"):
        patch.setattr("recurra.training.journal.Journal.sync", full)
        recurra.train("digits", tiny, out=tmp_path / "my run")
    assert recurra.resume(tmp_path / "my run").result["steps"] == 15


def test_a_diverged_run_continues_at_a_lower_rate(tiny, tmp_path):
    with pytest.raises(RunError, match=r"diverged.*train\.lr="):
        recurra.train("digits", tiny | {"train.lr": 1e30}, out=tmp_path / "run")
    assert not (tmp_path / "run" / "result.json").exists()
    assert recurra.resume(tmp_path / "run", "train.lr=0.01").result["test"]["loss"] < 2


def test_sigkill_of_a_real_process_loses_nothing(tiny, tmp_path):
    tiny |= {"train.epochs": 20}
    arguments = [f"{key}={value}" for key, value in tiny.items()]
    killed = tmp_path / "killed"
    command = [sys.executable, "-m", "recurra", "train", "digits", *arguments, "train.checkpoint_every=1"]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen([*command, "--out", killed], env=environment) as process:
        while process.poll() is None and not (killed / "model.safetensors").exists():
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (killed / "result.json").exists()

    recurra.resume(killed, "train.checkpoint_every=null")
    whole = recurra.train("digits", tiny, out=tmp_path / "whole")
    assert (killed / "model.safetensors").read_bytes() == (whole.path / "model.safetensors").read_bytes()


def test_training_options_survive_the_recipe_file_and_resume_exactly(tiny, tmp_path):
    overrides = [f"{key}={value}" for key, value in tiny.items()] + [
        "train.optimiser=SGD",
        "train.options.nesterov=true",
        "train.precision=bfloat16",
        "train.schedule={kind: milestones, at: [1, 2], unit: epochs, factor: 0.5}",
        "train.schedules=[{of: momentum, kind: ramp, every: 2}, {of: smoothing, kind: linear}]",
        "train.groups=[{match: '*.weight', optimiser: adam, options: {eps: 1e-6, betas: [0.8, 0.9]}}]",
    ]
    whole = recurra.train("digits", overrides, out=tmp_path / "whole")
    recurra.train("digits", [*overrides, "train.max_steps=7"], out=tmp_path / "parts")
    recurra.resume(tmp_path / "parts", "train.max_steps=null")
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    assert (whole.metrics[-3]["lr"], whole.metrics[0]["momentum"]) == (0.0025, 0.5)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        (["checkpoints/*"], r"no checkpoints left.*train\.init="),
        (["checkpoints/*", "result.json"], r"no checkpoints left.*train\.init="),
        (["checkpoints/*/state.json"], "every checkpoint .* is damaged"),
        (["model.json"], r"cannot read .*model\.json"),
    ],
)
def test_a_run_that_cannot_go_on_is_left_as_it_is(copied, lost, message):
    for path in [path for pattern in lost for path in copied.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = contents(copied)
    with pytest.raises(InputError, match=message):
        recurra.resume(copied, "train.epochs=13")
    assert contents(copied) == before


def test_a_run_killed_before_its_recipe_frees_its_folder_but_the_users_code_does_not(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "cell-0123456789ab.py").touch()
    RunFolder(tmp_path).require_unused()
    (tmp_path / "code" / "cell.py").touch()
    with pytest.raises(InputError, match="is not empty"):
        RunFolder(tmp_path).require_unused()
