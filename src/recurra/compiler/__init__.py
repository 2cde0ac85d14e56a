"""Turns a plain PyTorch step into kernels that run the whole sequence."""

from recurra.compiler.api import scan
from recurra.compiler.errors import CompileError

__all__ = ["CompileError", "scan"]
