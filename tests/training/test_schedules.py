import re

import pytest
from pydantic import ValidationError

import recurra
from recurra.training.schedules import Clock, Schedule
from tests.fitting import assert_resumes_exactly, fit, network

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.8] * 6),
        ({"kind": "jump", "at": 2, "to": 0.1}, [0.8, 0.8, 0.1, 0.1, 0.1, 0.1]),
        ({"kind": "jump", "at": 2, "to": 0.1, "unit": "epochs"}, [0.8, 0.8, 0.8, 0.8, 0.1, 0.1]),
        ({"kind": "linear", "over": 4}, [0.8, 0.6, 0.4, 0.2, 0, 0]),
        ({"kind": "cosine", "to": 0.4, "over": 3}, [0.8, 0.7, 0.5, 0.4, 0.4, 0.4]),
        ({"kind": "staircase", "every": 2, "to": 0.2}, [0.8, 0.8, 0.6, 0.6, 0.4, 0.4]),
        ({"kind": "decay", "every": 1, "unit": "epochs", "factor": 0.5}, [0.8, 0.8, 0.4, 0.4, 0.2, 0.2]),
        ({"kind": "milestones", "at": [1, 4], "factor": 0.5}, [0.8, 0.4, 0.4, 0.4, 0.2, 0.2]),
        ({"kind": "ramp", "every": 2}, [0.5, 0.5, 0.75, 0.75, 0.8, 0.8]),
    ],
    ids=str,
)
def test_values(schedule, expected):
    schedule = Schedule.model_validate(schedule)
    assert [schedule.value(0.8, Clock(step, 6, 2)) for step in range(6)] == pytest.approx(expected)
    assert Schedule.model_validate(schedule.model_dump()) == schedule


def test_a_warm_up_comes_first():
    cosine = Schedule(kind="cosine")
    assert [cosine.value(2, Clock(step, 10), 0.2) for step in (0, 1, 2, 6)] == pytest.approx([1, 2, 2, 1])
    assert cosine.value(2, Clock(0, 1), 0.2) == 2


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("cosin", "Did you mean cosine?"),
        ({"kind": "jump", "at": 3}, "needs to"),
        ({"kind": "cosine", "factor": 0.5}, "takes no factor"),
        ({"kind": "jump", "at": [1, 2], "to": 0}, "happens once"),
    ],
)
def test_a_wrong_schedule_is_explained(schedule, message):
    with pytest.raises(ValidationError, match=re.escape(message)):
        Schedule.model_validate(schedule)


def test_a_plateau_cuts_the_rate_and_survives_a_kill(tmp_path):
    class Script(recurra.Callback):
        def before_step(self, trainer):
            Script.score = [5, 6, 6, 4, 6, 6, 6, 6, 6, 6, 6][trainer.progress.epoch]

    run = assert_resumes_exactly(
        tmp_path,
        network,
        kills=(6, 9),
        callbacks=lambda: [Script()],
        schedule={"kind": "plateau", "patience": 2, "factor": 0.5, "to": 0.15},
        metrics={"score": lambda output, target: Script.score},
        **{"select": "score", "maximise": False, "lr": 0.8, "warmup": 0, "epochs": 10, "batch_size": 22},
    )
    rates = [record["lr"] for record in run.metrics if record["split"] == "train"]
    assert rates == [0.8, 0.8, 0.8, 0.4, 0.4, 0.4, 0.2, 0.2, 0.15, 0.15]


def test_any_hyperparameter_follows_its_schedule(tmp_path):
    seen = []

    class Watch(recurra.Callback):
        def before_step(self, trainer):
            matrices, biases, last, _ = trainer.optimiser.param_groups
            dropout = trainer.model[2].p
            seen.append(
                [matrices["betas"][0], matrices["weight_decay"], biases["weight_decay"], dropout, last["lr"]]
            )

    jump = {"kind": "jump", "at": 2}
    targets = {"momentum": 0.5, "weight_decay": 0.2, "2.p": 0.3, "clip_norm": 0.01}
    run = assert_resumes_exactly(
        tmp_path,
        lambda: network(dropout=0.1),
        callbacks=lambda: [Watch()],
        schedules=[jump | {"of": name, "to": to} for name, to in targets.items()],
        groups=[{"match": "3", "lr_scale": 2, "schedules": [jump | {"of": "lr", "to": 0.01}]}],
    )
    assert seen[:3] == [[0.9, 0, 0, 0.1, 0.1]] * 2 + [[0.5, 0.2, 0, 0.3, 0.02]]
    assert run.metrics[1].items() >= (targets | {"lr/3": 0.01}).items()
    assert run.model[2].p == 0.1


def test_a_schedule_of_nothing_is_refused_and_leaves_the_folder_free(tmp_path):
    with pytest.raises(recurra.InputError, match=r"Did you mean momentum\?"):
        fit(tmp_path, schedules=[{"of": "momentun", "kind": "ramp"}])
    assert fit(tmp_path, schedules=[{"of": "momentum", "kind": "ramp"}]).metrics[0]["momentum"] == 0.5


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"of": "lr", "kind": "decay", "every": 1, "factor": 1e200}, "lr reaches inf at step 6"),
        ({"of": "lr", "kind": "steps", "at": [2, 4], "factors": [1e200, 1]}, "lr reaches 5e+198 at step 3"),
        ({"of": "momentum", "kind": "milestones", "at": 3, "factor": 2}, "momentum reaches 1.8 at step 4"),
        ({"of": "2.p", "kind": "decay", "every": 1, "factor": 2}, "2.p reaches 3.2 at step 6"),
        ({"of": "*.p", "kind": "jump", "at": 1, "unit": "epochs", "to": -1}, "*.p reaches -1 at step 4"),
    ],
)
def test_a_schedule_that_leaves_its_range_is_refused_before_training(schedule, message, tmp_path):
    with pytest.raises(recurra.InputError, match=re.escape(message)):
        fit(tmp_path, network(dropout=0.1), schedules=[schedule])
    assert not (tmp_path / "recipe.yaml").exists()


def test_a_schedule_is_held_to_its_range_only_as_far_as_the_run_goes(tmp_path):
    doubling = [{"of": "2.p", "kind": "decay", "every": 1, "factor": 2}]
    assert fit(tmp_path / "short", network(0.1), schedules=doubling, max_steps=4).result["steps"] == 4
    with pytest.raises(recurra.InputError, match=r"reaches 1\.6 at step 5"):
        fit(tmp_path / "patient", network(0.1), schedules=doubling, patience=9)
