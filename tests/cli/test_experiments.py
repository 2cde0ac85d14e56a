import json
import shlex

import pytest

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def tiny(tiny):
    return shlex.join(f"{key}={value}" for key, value in tiny.items())


def test_sweep_prints_a_ranking_and_only_the_winners_test_score(recurra, tiny):
    status, output, notices = recurra(f"sweep digits train.lr=1e-9,0.05 {tiny}")
    assert (status, notices.count("Trial"), output.count("test")) == (0, 2, 1)
    assert output.split()[:4] == ["rank", "trial", "state", "valid_accuracy"]
    assert "runs/digits-sweep/trial-001" in output
    assert recurra("sweep runs/digits-sweep")[:2] == (0, output)
    assert recurra("sweep runs/digits-sweep seed=1,2")[0] == 2


def test_bench(recurra, tiny):
    assert "samples/s" in recurra(f"bench digits --steps 2 {tiny}")[1]
    assert json.loads(recurra(f"bench digits --steps 3 --json {tiny}")[1])["steps"] == 3


def test_export_a_stream(recurra, trained, tmp_path):
    status, output, notices = recurra(f"export {trained.path} --out new/step.onnx --stream")
    assert (status, notices) == (0, "")
    assert "input pixels float32 [batch] input reset bool [batch]" in " ".join(output.split())
    assert (tmp_path / "new/step.onnx").is_file()


@pytest.mark.parametrize(
    ("line", "extra"), [("export run --out a.onnx", "export"), ("sweep digits", "sweep")]
)
def test_a_missing_extra_is_one_line(line, extra, recurra, monkeypatch):
    monkeypatch.setattr("recurra.errors.find_spec", lambda name: None)
    status, _, message = recurra(line)
    assert (status, message.count("\n")) == (2, 1)
    assert f"pip install 'recurra[{extra}]'" in message
