"""The keys of the `data` section for whole series."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from recurra.config import Columns, Share
from recurra.data.distortion import Distortion
from recurra.data.tables import TableConfig


def _listed(names: Any) -> Any:
    return names if names is None else [str(name) for name in (names if isinstance(names, list) else [names])]


Names = Annotated[Annotated[list[str], Field(min_length=1)] | None, BeforeValidator(_listed)]


class SeriesConfig(TableConfig):
    target: Names = None
    series: Names = None
    channels: Names = None
    time: Columns = None
    date_format: str | None = None
    day_first: bool | None = None
    wide: bool = False  # A table's row is a whole series.

    channels_first: bool | None = None
    max_length: Annotated[int, Field(ge=2)] = 1024
    valid_share: Annotated[float, Field(gt=0, lt=1)] = 0.15
    test_share: Share = 0.2
    distort: Distortion = Distortion(noise=0)
