"""Every recipe's runs as a release stored them, with their data. `pin_release.py` makes the archives.

Never rewrite an archive: when a test here fails, users' runs have stopped working too.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import recurra
from recurra import tasks
from tests.runs.pin_release import Regressor, fit

ARCHIVES = sorted(Path(__file__).with_name("stored").glob("*/*.tar.xz"))
OF_FIT = [path for path in ARCHIVES if path.name == "fit.tar.xz"]
OF_RECIPES = [path for path in ARCHIVES if path not in OF_FIT]
# Their fingerprints cover computed floats, a calendar and drawn scenes, which differ between processors.
WITHOUT_FINGERPRINTS = {"forecast.tar.xz": "forecast", "caption-digits.tar.xz": "caption"}


def each_of(archives):
    names = [f"{path.parent.name}/{path.name.removesuffix('.tar.xz')}" for path in archives]
    return pytest.mark.parametrize("expected", archives, ids=names, indirect=True)


@pytest.fixture
def expected(request, tmp_path, monkeypatch, no_report):
    """Unpacks the runs into the working directory, to which their paths are relative."""
    with tarfile.open(request.param) as tar:
        for member in tar:
            (file := tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(tar.extractfile(member).read())
    monkeypatch.chdir(tmp_path)
    if task := WITHOUT_FINGERPRINTS.get(request.param.name):
        monkeypatch.setattr(tasks.find(task), "fingerprint", staticmethod(lambda examples: ""))
        for file in Path().glob("*/model.json"):
            description = json.loads(file.read_bytes())
            file.write_text(json.dumps(description | {"data": dict.fromkeys(description["data"], "")}))
    return json.loads(Path("expected.json").read_text())


def leaves(value, key=""):
    if isinstance(value, dict | list | tuple):
        for name, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(member, f"{key}/{name}")
    else:
        yield key, value if isinstance(value, int | float | None) else str(value)


def assert_close(actual, stored, rel=1e-4):
    """Floats may differ as they do between processors, and nothing else may."""
    assert dict(leaves(actual)) == {
        key: pytest.approx(leaf, rel=rel, abs=1e-5, nan_ok=True) if isinstance(leaf, float) else leaf
        for key, leaf in leaves(stored)
    }


def assert_same_training(resumed, finished):
    """Training magnifies last bits, which can then change a count or a rank. So only losses are compared."""

    def history(run):
        kept = ("stage", "epoch", "step", "split", "lr", "loss")
        records = [{key: each.get(key) for key in kept} for each in run.metrics if each["split"] == "train"]
        return (
            run.result["steps"],
            sorted(run.result["test"]),
            [each["split"] for each in run.metrics],
            records,
        )

    assert_close(history(resumed), history(finished), rel=2e-3)


def test_no_archive_is_lost():
    assert sum(path.parent.name == "release-b3d27ab" for path in ARCHIVES) == 44  # 43 recipes and `fit`.


@each_of(OF_RECIPES)
def test_a_finished_run_predicts_and_scores_the_same(expected):
    run = recurra.load("finished")
    assert_close(run.predict(expected["inputs"]).to_dict("split"), expected["predictions"])
    assert_close(run.evaluate(), run.result["test"])


@each_of(OF_RECIPES)
def test_a_killed_run_resumes_as_the_finished_one_trained(expected):
    assert not Path("killed/result.json").exists()
    before = Path("killed/metrics.jsonl").read_bytes()
    resumed = recurra.resume("killed", progress=False)
    assert Path("killed/metrics.jsonl").read_bytes().startswith(before), "it began again"
    assert_same_training(resumed, recurra.load("finished"))


@each_of(OF_FIT)
def test_runs_of_fit_predict_score_and_resume_the_same(expected):
    run = recurra.load("finished", model=Regressor(), loss=nn.MSELoss())
    x, y = np.load("x.npy"), np.load("y.npy")
    assert_close(run.predict(x).tolist(), expected["predictions"])
    assert_close(run.evaluate((x[32:], y[32:])), run.result["test"])
    assert_same_training(fit("killed"), run)
