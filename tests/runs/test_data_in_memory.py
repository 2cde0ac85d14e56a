import numpy as np
import pandas as pd
import pytest

import recurra
from recurra import InputError
from tests.tiny import shrink

pytestmark = pytest.mark.usefixtures("no_report")

DAYS = pd.date_range("2024-01-01", periods=70)
UNITS = 50 + 10 * np.sin(np.arange(70) * 2 * np.pi / 7).round(2)
SALES = pd.DataFrame({"day": DAYS, "units": UNITS})
SMALL = {"data.horizon": 3, "model.hidden_size": 4, "train.epochs": 2, "train.batches": 2}


def forecast(out, data=None, **overrides):
    return recurra.train("forecast", SMALL | overrides, data=data, out=out, progress=False)


def test_a_frame_gives_its_files_run_and_resumes_only_with_the_same_data(tmp_path):
    SALES.to_parquet(tmp_path / "sales.parquet")
    from_file = forecast(tmp_path / "file", **{"data.path": tmp_path / "sales.parquet"})
    stopped = forecast(tmp_path / "frame", SALES, **{"train.max_steps": 1})
    more = {"train.max_steps": None}
    with pytest.raises(InputError, match="pass data="):
        recurra.resume(stopped.path, more)
    with pytest.raises(InputError, match="Pass the original data"):
        recurra.resume(stopped.path, more, data=SALES.assign(units=UNITS + 1))
    resumed = recurra.resume(stopped.path, more, data=SALES, progress=False)
    assert resumed.predict(SALES).equals(from_file.predict(tmp_path / "sales.parquet"))
    assert recurra.load(resumed.path).evaluate(SALES) == from_file.result["test"]


@pytest.mark.parametrize(
    ("data", "series", "first"),
    [
        (np.arange(70), ["y"], 71),
        (np.stack([UNITS, -UNITS], axis=1), ["y0", "y1"], 71),
        (pd.Series(UNITS, DAYS, name="units"), ["units"], pd.Timestamp("2024-03-11")),
    ],
    ids=["counts", "two columns", "series"],
)
def test_arrays_are_forecast_column_by_column(data, series, first, tmp_path):
    table = forecast(tmp_path, data).predict(data)
    assert table["series"].unique().tolist() == series
    assert table["time"][0] == first


def test_run_to_failure_logs_in_a_frame(tmp_path):
    overrides, _ = shrink("remaining-life", tmp_path / "data")
    logs = pd.DataFrame(
        [(unit, cycle, cycle / (20 + unit)) for unit in range(10) for cycle in range(1, 21 + unit)],
        columns=["unit", "cycle", "wear"],
    )
    overrides = {key: value for key, value in overrides.items() if not key.startswith("data.")}
    run = recurra.train("remaining-life", overrides, data=logs, out=tmp_path / "run", progress=False)
    assert len(run.predict(logs)) == 10
    assert run.evaluate(logs).keys() == run.result["test"].keys()


def test_data_that_cannot_apply_is_refused(tmp_path, trained):
    with pytest.raises(InputError, match="Give one of them"):
        forecast(tmp_path, SALES, **{"data.path": "sales.csv"})
    with pytest.raises(InputError, match="reads its data from files"):
        recurra.train("adding", data=UNITS, out=tmp_path)
    with pytest.raises(InputError, match="the input"):
        trained.evaluate(UNITS)
