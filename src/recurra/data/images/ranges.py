"""Which values are black and white, and what becomes of values beyond them."""

import logging
from dataclasses import replace

from recurra.data.images.config import Conversion
from recurra.data.images.sets import BYTES, UNIT, ImageSet, Span
from recurra.errors import InputError

log = logging.getLogger(__name__)

ROUNDING = 1e-5  # As a share of the range, what float arithmetic may overshoot it by.
_USUAL = [(0, 1), (-1, 1), (0, 16), (0, 255), (0, 65535)]


def with_span(found: ImageSet, conversion: Conversion) -> ImageSet:
    """Training images within a known range. Only floats that are to be standardised have none."""
    found, stated = _narrowed(found), conversion.range
    if conversion.standardise and found.images.is_floating_point() and not (stated or conversion.clip):
        return found
    if found.span == BYTES and (not _fits_bytes(stated) if stated else found.extremes()[1] <= 1):
        raise InputError(
            f"the image files of {found.origin} are read as 8 bits, 0 to 255, and run from {_run(found)}. "
            "Set data.range to black and white on that scale, or save the images as one .npy array."
        )
    span = stated or found.span or _evident_span(found) or UNIT
    if _is_shrunk(found, span):
        raise InputError(
            f"the pixels of {found.origin} run only from {_run(found)}, but data.range is {list(span)}. "
            "Leave it out."
        )
    if (row := _first_outside(found, span)) is not None and not conversion.clip:
        least, most = found.extremes()
        low, high = next((each for each in _USUAL if each[0] <= least and most <= each[1]), (least, most))
        raise InputError(
            f"the pixels of {found.origin} run from {_run(found)}, outside the range {span[0]:g} to "
            f"{span[1]:g}, first in {found.names[row] if found.names else f'image {row}'}. Give the values "
            f"of black and white, as in data.range=[{low:g},{high:g}], or set data.clip=true, or for a model "
            "of unbounded values data.standardise=true."
        )
    return _clipped(found, span)


def in_span(found: ImageSet, span: Span, conversion: Conversion) -> ImageSet:
    """Further images, in the units of training images whose range was `span`."""
    found = _narrowed(found)
    if conversion.range is not None:
        own = None if _fits_bytes(span) else found.span
    else:
        own = found.span or (_evident_span(found) if span in (BYTES, UNIT) else None)
    if own is not None and own != span:
        images = found.images.float() * (span[1] - span[0]) / own[1] + span[0]
        return _clipped(replace(found, images=images), span)
    if _is_shrunk(found, span) or (not conversion.clip and _first_outside(found, span) is not None):
        raise _wrong_units(found, span)
    return _clipped(found, span)


def check_units(found: ImageSet, seen: Span, *, beyond: float, within: float) -> None:
    """For a model without a range. Refuses values that leave those `seen` in training by over `beyond` times
    their width, or that all lie `within` a share of it."""
    (low, high), (least, most) = seen, found.extremes()
    width = (high - low) or 1.0
    if least < low - beyond * width or most > high + beyond * width or 0 < most - least < within * width:
        raise _wrong_units(found, seen)


def _wrong_units(found: ImageSet, span: Span) -> InputError:
    return InputError(
        f"the pixels of {found.origin} run from {_run(found)}, but the model was trained on "
        f"{span[0]:g} to {span[1]:g}. Scale them to that range."
    )


def _run(found: ImageSet) -> str:
    return "{:g} to {:g}".format(*found.extremes())


def _fits_bytes(span: Span) -> bool:
    return span[0] >= 0 and span[1] <= 255


def _narrowed(found: ImageSet) -> ImageSet:
    is_bytes = found.integral and _fits_bytes(found.extremes())
    return replace(found, images=found.images.byte()) if is_bytes else found


def _evident_span(found: ImageSet) -> Span | None:
    """An array of only 0 and 1 is a binary image, not a very dark one."""
    least, most = found.extremes()
    if least >= -ROUNDING and most <= 1 + ROUNDING:
        return UNIT
    return None if found.images.is_floating_point() else BYTES


def _is_shrunk(found: ImageSet, span: Span) -> bool:
    """Whether fractions from 0 to 1 stand where far larger values belong."""
    if span[1] - span[0] < 8 or not found.images.is_floating_point():
        return False
    return _evident_span(found) == UNIT and bool(found.images.frac().any())


def _first_outside(found: ImageSet, span: Span) -> int | None:
    slack = ROUNDING * (span[1] - span[0])
    rows = found.images.flatten(1)
    outside = (rows.amin(dim=1).double() < span[0] - slack) | (rows.amax(dim=1).double() > span[1] + slack)
    return int(outside.byte().argmax()) if outside.any() else None


def _clipped(found: ImageSet, span: Span) -> ImageSet:
    least, most = found.extremes()
    if span[0] <= least and most <= span[1]:
        return replace(found, span=span)
    if _first_outside(found, span) is not None:
        log.warning("Clipped the pixels of %s, from %s, to %g to %g.", found.origin, _run(found), *span)
    return replace(found, images=found.images.float().clamp(*span), span=span)
