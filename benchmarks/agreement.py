"""No contender is timed until its results agree with the reference."""

import sys
import warnings
from contextlib import contextmanager

import numpy as np
import torch

from benchmarks.case import UnsupportedError


class DisagreementError(Exception):
    pass


def check(results, expected, names, tolerance):
    for name, found, right in zip(names, map(_array, results), map(_array, expected), strict=True):
        error = (
            np.linalg.norm(found - right) / np.linalg.norm(right) if found.shape == right.shape else np.inf
        )
        if not error <= tolerance:
            raise DisagreementError(f"{name} is off by {error:.1e} of its norm.")


@contextmanager
def excusing(peer, excuses):
    """One peer's fault should not cost the whole run: `excuses[peer]` gets a word on it for the table."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UnsupportedError as reason:
        excuses[peer] = str(reason)
    except ModuleNotFoundError as error:
        excuses[peer] = f"no {error.name}"
    except Exception as error:
        excuses[peer] = "differs" if isinstance(error, DisagreementError) else "fails"
        print(f"{peer}: {error!r:.300}", file=sys.stderr)


def _array(result):
    return result.float().numpy(force=True) if isinstance(result, torch.Tensor) else np.asarray(result)
