"""Which values are black and white, and what becomes of values beyond them."""

import logging
from dataclasses import replace

from recurra.data.images.config import Conversion
from recurra.data.images.sets import BYTES, UNIT, ImageSet, Span
from recurra.errors import InputError

log = logging.getLogger(__name__)

ROUNDING = 1e-5  # As a share of the range, what float arithmetic may overshoot it by.


def with_span(found: ImageSet, conversion: Conversion) -> ImageSet:
    """Training images within a known range. Only values that are to be standardised may have none."""
    span = conversion.range or found.span or _evident_span(found)
    if span is None and conversion.standardise and not conversion.clip:
        return found
    return _within(found, span or UNIT, conversion, trained=False)


def in_span(found: ImageSet, span: Span | None, conversion: Conversion) -> ImageSet:
    """Further images, in the units of training images whose range was `span`."""
    if span is None:
        return replace(found, span=None)
    own = found.span or _evident_span(found)
    if conversion.range is None and own is not None and own != span:
        if span in (BYTES, UNIT) or found.span is not None:
            return replace(found, images=found.images * span[1] / own[1], span=span)
    if own == UNIT and span[1] - span[0] > 7 and found.images.float().frac().any():
        raise wrong_units(found, span)
    return _within(found, span, conversion, trained=True)


def wrong_units(found: ImageSet, span: Span) -> InputError:
    least, most = extremes(found)
    return InputError(
        f"the pixels of {found.origin} run from {least:g} to {most:g}, but the model was trained on "
        f"{span[0]:g} to {span[1]:g}. Scale them to that range."
    )


def extremes(found: ImageSet) -> Span:
    least, most = found.images.aminmax()
    return float(least), float(most)


def _evident_span(found: ImageSet) -> Span | None:
    """Bytes that are all 0 or 1 are a binary image, not a very dark one."""
    least, most = extremes(found)
    if least >= -ROUNDING and most <= 1 + ROUNDING:
        return UNIT
    return None if found.images.is_floating_point() else BYTES


def _within(found: ImageSet, span: Span, conversion: Conversion, trained: bool) -> ImageSet:
    (low, high), (least, most) = span, extremes(found)
    if low <= least and most <= high:
        return replace(found, span=span)
    slack = ROUNDING * (high - low)
    if least < low - slack or most > high + slack:
        outside = ((found.images < low - slack) | (found.images > high + slack)).flatten(1).any(dim=1)
        if not conversion.clip:
            raise (
                wrong_units(found, span)
                if trained
                else _out_of_range(found, span, int(outside.byte().argmax()))
            )
        log.warning("Clipped %d images of %s to the range %g to %g.", outside.sum(), found.origin, low, high)
    return replace(found, images=found.images.float().clamp(low, high), span=span)


def _out_of_range(found: ImageSet, span: Span, row: int) -> InputError:
    least, most = extremes(found)
    usual = [(0, 1), (-1, 1), (0, 16), (0, 255), (0, 65535), (least, most)]
    low, high = next((low, high) for low, high in usual if low <= least and most <= high)
    return InputError(
        f"the pixels of {found.origin} run from {least:g} to {most:g}, outside the range {span[0]:g} to "
        f"{span[1]:g}, first in {found.names[row] if found.names else f'image {row}'}. Give the values of "
        f"black and white, as in data.range=[{low:g},{high:g}], or set data.clip=true, or for a model of "
        "unbounded values data.standardise=true."
    )


def check_similar(found: ImageSet, seen: Span) -> None:
    """Where no range was stated, values far beyond those of training, or far closer together, are refused."""
    (low, high), (least, most) = seen, extremes(found)
    width = (high - low) or 1.0
    if least < low - width or most > high + width or 0 < most - least < width / 7:
        raise wrong_units(found, seen)
