"""Whole series of any lengths, each with a class or numbers to predict."""

from recurra.data.series.arrays import from_arrays
from recurra.data.series.collection import Series
from recurra.data.series.config import SeriesConfig
from recurra.data.series.sources import Reader, find_sources

__all__ = ["Reader", "Series", "SeriesConfig", "find_sources", "from_arrays"]
