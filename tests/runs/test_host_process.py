"""A library call leaves its caller's process, and the files that it fails to replace, as they were."""

import os
import random
import stat

import numpy as np
import pandas as pd
import pytest
import torch

import recurra
from recurra.data.tables import write_table
from recurra.durable import saving
from tests.fitting import Augmented, KillAt, Killed, fit, network

pytestmark = pytest.mark.usefixtures("no_report")
TINY = {"data.horizon": 2, "train.max_steps": 1, "train.device": "cpu"}


def state():
    generators = torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()
    return generators, torch.get_num_threads(), torch.backends.cudnn.deterministic, torch.is_grad_enabled()


def test_calls_leave_the_generators_and_flags_as_they_were(tmp_path):
    model, data = network(dropout=0.5), (Augmented(22), Augmented(9))
    days = pd.DataFrame({"date": pd.date_range("2022-01-01", periods=99), "v": np.sin(np.arange(99))})
    days.to_csv(file := tmp_path / "days.csv", index=False)
    settings, before = TINY | {"data.path": str(file)}, state()
    with pytest.raises(Killed):
        fit(tmp_path / "fit", model, data, callbacks=[KillAt(2)])
    fit(tmp_path / "fit", model, data, resume=True).evaluate(data[1])
    recurra.train("forecast", settings, out=tmp_path / "run", progress=False).predict(file)
    recurra.resume(tmp_path / "run", {"train.max_steps": 2}, progress=False)
    recurra.load(tmp_path / "run").evaluate()
    recurra.bench("forecast", settings, steps=1, warmup=0)
    recurra.sweep("forecast", settings | {"train.lr": [0.1, 0.01]}, out=tmp_path / "sweep", trials=1)
    assert state() == before


def test_an_interrupted_extension_keeps_the_result_and_report_and_goes_on(tmp_path):
    fit(tmp_path)
    files = [tmp_path / "result.json", tmp_path / "report.html"]
    before = [file.read_bytes() for file in files]
    with pytest.raises(Killed):
        fit(tmp_path, resume=True, epochs=4, callbacks=[KillAt(8)])
    assert [file.read_bytes() for file in files] == before
    with pytest.raises(recurra.InputError, match="has not finished"):
        _ = recurra.load(tmp_path, model=network()).result
    assert fit(tmp_path, resume=True, epochs=4).result["steps"] == 12


def test_a_table_that_fails_half_way_leaves_the_old_file(tmp_path):
    (file := tmp_path / "next.csv").write_text("old")
    with pytest.raises(UnicodeEncodeError):
        write_table(pd.DataFrame({"name": pd.Series(["a"] * 9 + ["\ud800"], dtype=object)}), file)
    assert (file.read_text(), list(tmp_path.iterdir())) == ("old", [file])


@pytest.mark.skipif(os.name != "posix", reason="needs links and permissions")
def test_a_saved_file_keeps_its_link_and_permissions(tmp_path):
    (file := tmp_path / "private.csv").touch(0o600)
    (link := tmp_path / "latest.csv").symlink_to(file)
    with saving(link) as opened:
        opened.write(b"new")
    assert (link.is_symlink(), file.read_text(), stat.S_IMODE(file.stat().st_mode)) == (True, "new", 0o600)
