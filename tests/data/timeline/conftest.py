import json

import pandas as pd
import pytest

from recurra.data.tables import read_table
from recurra.data.timeline import TimeConfig, lay_out


@pytest.fixture
def lay(tmp_path):
    """Lays out columns through a CSV file, in which row 0 is line 2. A bare list is the column `date`."""

    def lay(columns, after=None, **keys):
        frame = pd.DataFrame(columns if isinstance(columns, dict | pd.DataFrame) else {"date": columns})
        frame = frame.assign(value=[0.25 + row * 7 % 11 for row in range(len(frame))])
        frame.to_csv(tmp_path / "t.csv", index=False)
        settled = after and json.loads(json.dumps(after.settled()))
        return lay_out(read_table(tmp_path / "t.csv"), TimeConfig(**keys), settled, spare=["value"])

    return lay


@pytest.fixture
def timeline():
    """The times of one series' steps, and of some more."""
    return lambda layout, more=0, series=0: list(layout.times(series, range(layout.lengths[series] + more)))
