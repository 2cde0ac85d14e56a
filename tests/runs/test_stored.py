"""Runs as earlier releases wrote them. Never rewrite one: add a migration, and a folder for each format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import recurra

pytestmark = pytest.mark.parametrize(
    "stored", sorted(Path(__file__).with_name("stored").glob("format-*")), ids=lambda path: path.name
)


def test_it_scores_what_it_scored(stored):
    run = recurra.load(stored)
    scores, stored_scores = run.evaluate(), run.result["test"]
    assert {name: scores[name] for name in stored_scores} == pytest.approx(stored_scores, rel=1e-5)


def test_its_predictions_earn_the_scores_that_it_stored(stored):
    run = recurra.load(stored)
    test = run.task.read(run.recipe).test
    labels = [test.classes[index] for index in test.labels]
    table = run.predict(test.images.numpy())
    chances = [table.at[row, f"p_{label}"] for row, label in enumerate(labels)]
    earned = {"accuracy": (table.label == labels).mean(), "loss": -np.log(chances).mean()}
    assert earned == pytest.approx(run.result["test"], rel=1e-5)


@pytest.mark.usefixtures("no_report")
def test_it_resumes_where_it_stopped(stored, tmp_path):
    before = recurra.load(stored)
    after = recurra.resume(shutil.copytree(stored, tmp_path / "run"), "train.max_steps=null")
    assert after.metrics[0] == before.metrics[0]
    assert after.result["steps"] > before.result["steps"]
    assert after.result["test"]["loss"] < before.result["test"]["loss"]


@pytest.mark.usefixtures("no_report")
def test_changed_facts_are_refused_once_it_has_been_written_again(stored, tmp_path):
    run = recurra.resume(shutil.copytree(stored, tmp_path / "run"), "train.max_steps=5")
    description = json.loads((file := run.path / "model.json").read_text())
    file.write_text(json.dumps(description))
    recurra.load(run.path)
    description["facts"]["mean"] += 1
    file.write_text(json.dumps(description))
    with pytest.raises(recurra.InputError, match="do not match their checksum"):
        recurra.load(run.path)


def test_its_metrics_outlive_a_torn_line_and_a_lost_file(stored, tmp_path):
    run = recurra.load(shutil.copytree(stored, tmp_path / "run"))
    records, file = run.metrics, run.path / "metrics.jsonl"
    file.write_bytes(file.read_bytes() + b'{"time": \0\0\n')
    assert run.metrics == records != []
    file.unlink()
    assert run.metrics == []
