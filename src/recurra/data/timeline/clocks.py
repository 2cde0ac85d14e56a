"""The clock on which a table's rows are regular: UTC for hours, and the wall's clock for days."""

from datetime import timedelta, timezone
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from recurra.data.timeline import zones
from recurra.data.timeline.frequency import Times
from recurra.data.timeline.ticks import HOUR, NO_TIME, Cite, Ints, Stamps
from recurra.data.timeline.zones import Clock
from recurra.errors import InputError


def choose(
    stamps: Stamps, series: Ints, named: str | None, known: dict[str, Any] | None, cite: Cite
) -> tuple[Clock, Times]:
    """`named` is the zone that the user gave, and `known` the training file's clock. Adds to the notes."""
    if stamps.offsets is not None:
        return _for_zoned_times(stamps, series, named, known or {})
    local = Times.of(stamps.ticks, series)
    if not stamps.units.dated or (len(local.strides) and local.usual > HOUR):
        return Clock(), local
    if known and known["zone"]:
        clock: Clock | None = Clock(ZoneInfo(known["zone"]), known["elapsed"], lag=known["lag"])
    else:
        clock = Clock(ZoneInfo(named), elapsed=True) if named else zones.changing_clock(local)
    if clock is None or not clock.elapsed:
        return Clock(), local
    instants = zones.localize(stamps.ticks, series, clock)
    if (skipped := instants == NO_TIME).any():
        if not named:
            return Clock(), local
        raise InputError(
            f"{cite(int(skipped.argmax()))} does not exist in {named}, whose clocks skip that hour. "
            "Correct it, or leave data.timezone out."
        )
    if np.ptp(stamps.ticks - instants):
        stamps.notes.append(
            f"The clocks change for daylight saving, as in {clock.zone}. The hour that they skip is no gap, "
            "and the hour that comes twice is taken in the order of the rows."
        )
    return clock, Times.of(instants, series)


def _for_zoned_times(
    stamps: Stamps, series: Ints, named: str | None, known: dict[str, Any]
) -> tuple[Clock, Times]:
    assert stamps.offsets is not None
    wall, instants = stamps.ticks, stamps.ticks - stamps.offsets
    zone = stamps.zone or zones.zone_with(instants, stamps.offsets, known.get("zone"))
    if named:
        zone = ZoneInfo(named)
        wall = zones.to_wall(instants, zone)
    changes = np.ptp(wall - instants) > 0
    if zone is None:
        zone = timezone(timedelta(microseconds=int(stamps.offsets[instants.argmax()])))
        if changes:
            stamps.notes.append(f"Offsets from UTC vary. Times are given in {zone}; see data.timezone.")
    elif changes:
        stamps.notes.append(f"The clocks change for daylight saving, as in {zone}, and the future follows.")
    utc = Times.of(instants, series)
    local = utc.at(wall[utc.rows])
    elapsed = known["elapsed"] if known.get("aware") else _runs_on_utc(utc, local)
    return Clock(zone, elapsed, aware=True), utc if elapsed else local


def _runs_on_utc(utc: Times, local: Times) -> bool:
    if not len(utc.strides) or utc.usual <= HOUR or local.moves.sum() < utc.moves.sum():
        return True
    return len(np.unique(utc.strides)) < len(np.unique(local.strides))
