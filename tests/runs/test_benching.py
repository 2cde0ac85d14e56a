import itertools
import tempfile

import pytest

import recurra
from recurra.tasks.pixels import PixelTask


@pytest.mark.parametrize("batches", [1, 3])
def test_it_times_steps_alone_across_epochs_and_leaves_nothing(batches, tiny, tmp_path, monkeypatch):
    clock, evaluate = itertools.count(), PixelTask.evaluate

    def slow_validation(self, examples):
        for _ in range(100):
            next(clock)
        return evaluate(self, examples)

    monkeypatch.setattr("recurra.runs.benching.perf_counter", lambda: next(clock))
    monkeypatch.setattr(PixelTask, "evaluate", slow_validation)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    changes = {"train.epochs": 1, "train.batch_size": 17, "train.accumulate": batches}
    (stage,) = recurra.bench("digits", tiny | changes, steps=10, warmup=2)
    assert [stage[f"{name}_ms"] for name in ("mean", "median", "min", "max")] == [1000] * 4
    assert (stage["steps"], stage["samples_per_second"]) == (10, 17 * batches)
    assert stage["peak_memory_bytes"] > 2**26
    assert not list(tmp_path.glob("recurra-*"))


def test_no_steps_is_refused():
    with pytest.raises(recurra.InputError, match="--steps must be from 1"):
        recurra.bench("digits", steps=0)
