"""Numbers that look like codes for a missing value, such as -999. Only the user can say that they are."""

import re

import numpy as np

CODE = re.compile(r"-?99+(\.9+|\.25)?|-[2-9]00|-[1-9]000+|-3276[78]")
MIN_REPEATS = 3


def is_classic(code: float) -> bool:
    return f"{code}".startswith("-999")


def suspects(values: np.ndarray, later: bool) -> list[float]:
    """The extremes that are spelled as codes and lie far from the rest. A `later` file may be short."""
    found = []
    for sign in (-1, 1):
        others = sign * values[np.isfinite(values)]
        while len(others) and (extreme := others.max()) > 0:
            code = float(f"{sign * extreme:.7g}")  # As it was typed, even if it was stored as float32.
            if not CODE.fullmatch(f"{code:.15g}") or sign * extreme not in (code, float(np.float32(code))):
                break
            count, others = (others == extreme).sum(), others[others != extreme]
            reach = others.max(initial=0) / extreme
            plain = count >= MIN_REPEATS and reach < 0.2 and len(others)
            if not (plain or (sign < 0 and reach < 0.5 and (not later or is_classic(code)))):
                break
            found.append(code)
    return found
