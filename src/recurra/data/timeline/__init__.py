"""A table's rows on a regular grid of time, in one series or many."""

from recurra.data.timeline.config import TimeConfig
from recurra.data.timeline.layout import Layout
from recurra.data.timeline.placing import lay_out

__all__ = ["Layout", "TimeConfig", "lay_out"]
