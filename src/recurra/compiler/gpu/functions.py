"""What generated kernels call. Triton's interpreter has no libdevice or assembly, so it gets stand-ins."""
# ruff: noqa: ANN001, ANN002, ANN201, ANN202 (Triton reads annotations as its own types)
# mypy: ignore-errors

import builtins

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED = triton.knobs.runtime.interpret


class _TorchAsLibdevice:
    def __getattr__(self, name: str) -> object:
        from triton.runtime.interpreter import TensorHandle

        def evaluate(*args: tl.tensor) -> tl.tensor:
            function = getattr(torch, "round" if name == "rint" else name)
            result = function(*(torch.tensor(arg.handle.data) for arg in args))
            like = max(args, key=lambda arg: len(arg.shape))
            return tl.tensor(TensorHandle(result.numpy(), like.dtype.scalar), like.type)

        return evaluate


if INTERPRETED:
    libdevice = _TorchAsLibdevice()

    def range(*bounds):
        """Triton 3.6 turns a bound into an integer in a way that NumPy 2.4 refuses."""
        return builtins.range(*(b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds))

    @triton.jit
    def times(left, right):
        return left * right

    @triton.jit
    def sum_two(a, b, axis: tl.constexpr):
        return tl.sum(a, axis), tl.sum(b, axis)

    @triton.jit
    def sum_four(a, b, c, d, axis: tl.constexpr):
        return tl.sum(a, axis), tl.sum(b, axis), tl.sum(c, axis), tl.sum(d, axis)

else:

    @triton.jit
    def sum_two(a, b, axis: tl.constexpr):
        """Sums that go together wait for the other threads once."""
        return tl.reduce((a, b), axis, _add_two)

    @triton.jit
    def sum_four(a, b, c, d, axis: tl.constexpr):
        return tl.reduce((a, b, c, d), axis, _add_four)

    @triton.jit
    def _add_two(a, b, more_a, more_b):
        return a + more_a, b + more_b

    @triton.jit
    def _add_four(a, b, c, d, more_a, more_b, more_c, more_d):
        return a + more_a, b + more_b, c + more_c, d + more_d

    @triton.jit
    def times(left, right):
        """Never fused with an addition, so a value that the backward computes again has the same bits."""
        if left.dtype == tl.float64:
            return tl.inline_asm_elementwise(
                "mul.rn.f64 $0, $1, $2;", "=d,d,d", [left, right], tl.float64, True, 1
            )
        else:
            return tl.inline_asm_elementwise(
                "mul.rn.f32 $0, $1, $2;", "=f,f,f", [left, right], tl.float32, True, 1
            )


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def product_of(left, right):
    return left * right


@triton.jit
def round_to_bfloat16(x):
    bits = x.to(tl.int32, bitcast=True)
    rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) & -0x10000
    return tl.where(x != x, x, rounded.to(tl.float32, bitcast=True))


@triton.jit
def scramble(key, word):
    """The SplitMix64 finaliser. With `random_bits`, it draws the numbers that the CPU back end draws."""
    mixed = key.to(tl.uint64) + (tl.cast(word, tl.uint64) + 1) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB
    return mixed ^ (mixed >> 31)


@triton.jit
def random_bits(key, index):
    return _murmur(_murmur(index.to(tl.uint32) + key.to(tl.uint32)) + (key >> 32).to(tl.uint32))


@triton.jit
def _murmur(bits):
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def stamped(value, turn):
    """A float32 whose last bit tells odd turns from even ones: whoever sees the stamp has the value."""
    return (value.to(tl.int32, bitcast=True) & -2) | ((turn + 1) & 1)


@triton.jit
def is_stale(word, turn):
    return (word ^ (turn + 1)) & 1


@triton.jit
def value_of(word):
    return (word & -2).to(tl.float32, bitcast=True)
