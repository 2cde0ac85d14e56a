"""From a kernel's text to its launch. Triton keeps compiled code in its own cache on disk."""

import functools
import hashlib
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from recurra.compiler.errors import CompileError
from recurra.compiler.gpu import functions

Launch = Callable[[tuple[int, int, int], Sequence[int]], None]


def compile_for(text: str, warps: int, capability: int, together: bool = False) -> Any:
    """With `together`, the driver starts all blocks at once or refuses the launch."""
    function = _function(text)
    options = {"num_warps": warps, "num_stages": 1, "launch_cooperative_grid": together}
    options |= {"debug": "tl.device_assert" in text, "sanitize_overflow": False}
    source = ASTSource(function, dict.fromkeys(function.arg_names, "i64"))
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


@functools.lru_cache(maxsize=512)
def load(text: str, warps: int, device: int | None, together: bool = False) -> Launch:
    """For the current device, which `device` must name."""
    if functions.INTERPRETED:
        function = _function(text)
        return lambda grid, arguments: function[grid](*arguments)
    try:
        compiled = compile_for(text, warps, triton.runtime.driver.active.get_current_target().arch, together)
        compiled[1, 1, 1]  # loads the code, and raises if the card is too small for it
    except (
        Exception
    ) as error:  # Triton, its assembler and the C compiler that it calls share no type of error
        cause = str(error).strip().rpartition("\n")[2]
        raise CompileError(
            f"this step, as Triton failed to build it ({type(error).__name__}: {cause})"
        ) from error
    return lambda grid, arguments: compiled[grid](*arguments)


def _function(text: str) -> Any:
    name = f"<recurra kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name  # Triton reads the source
    scope = dict(vars(functions))
    exec(compile(text, name, "exec"), scope)
    return triton.jit(scope["kernel"])
