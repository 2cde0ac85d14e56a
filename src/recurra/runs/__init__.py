"""From a recipe to a task to a run folder: train, resume, load and report."""

from recurra.runs.fitting import fit
from recurra.runs.run import Run, load
from recurra.runs.session import resume, train
from recurra.runs.weights import load_weights

__all__ = ["Run", "fit", "load", "load_weights", "resume", "train"]
