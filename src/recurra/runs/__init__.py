"""From a recipe to a task to a run folder: train, resume, load and report."""

from recurra.runs.run import Run, load
from recurra.runs.session import resume, train

__all__ = ["Run", "load", "resume", "train"]
