"""Turns a plain PyTorch step into kernels that run the whole sequence.

trace -> lower -> optimise -> differentiate -> schedule -> emit; docs/compiler.md walks through them.
"""

from recurra.compiler.api import every, explain, scan, scan_known
from recurra.compiler.errors import CompileError
from recurra.compiler.stepper import Stepper

__all__ = ["CompileError", "Stepper", "every", "explain", "scan", "scan_known"]
