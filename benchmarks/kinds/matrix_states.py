"""Recurrences whose state is a matrix for each head: `[B, heads, keys, values]`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional as F

from benchmarks.kinds import chunked
from benchmarks.kinds.workload import Workload

CHUNKS = 16, 32, 64, 128
LOOP_ENTRIES = 2**27  # in all steps' states. The loop and JAX keep several copies of each


class Spelling(NamedTuple):
    outer: Callable  # (ops, k, v) -> k vᵀ
    read: Callable  # (ops, q, state) -> qᵀ state


SPELLINGS = {
    "einsum": Spelling(
        lambda ops, k, v: ops.einsum("bhk,bhv->bhkv", k, v),
        lambda ops, q, state: ops.einsum("bhk,bhkv->bhv", q, state),
    ),
    "matmul": Spelling(
        lambda ops, k, v: k[..., None] @ v[..., None, :],
        lambda ops, q, state: (q[..., None, :] @ state)[..., 0, :],
    ),
    "sums": Spelling(
        lambda ops, k, v: k[..., None] * v[..., None, :],
        lambda ops, q, state: (q[..., None] * state).sum(-2),
    ),
}


def gated_delta(ops, outer, read, state, x):
    """Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2025)."""
    q, k, v, log_decay, beta = x
    state = ops.exp(log_decay)[..., None] * state
    state = state + outer(ops, k, beta * (v - read(ops, k, state)))
    return state, read(ops, q, state)


def gla(ops, outer, read, state, x):
    """Gated linear attention (Yang and others, 2024), with a gate for each key channel."""
    q, k, v, log_decay = x
    state = ops.exp(log_decay)[..., None] * state + outer(ops, k, v)
    return state, read(ops, q, state)


def mlstm(ops, outer, read, state, x):
    """The mLSTM (Beck and others, 2024), with its normaliser and stabiliser."""
    (c, n, m), (q, k, v, log_forget, log_input) = state, x
    top = ops.maximum(log_forget + m, log_input)
    f, k = ops.exp(log_forget + m - top), ops.exp(log_input - top) * k
    c, n = f[..., None] * c + outer(ops, k, v), f * n + k
    return (c, n, top), read(ops, q, c) / ops.maximum(abs((q * n).sum(-1))[..., None], ops.exp(-top))


def rwkv7(ops, outer, read, state, x):
    """RWKV-7 (Peng and others, 2025): a diagonal transition plus one of rank one."""
    r, k, v, log_decay, a, b = x
    state = ops.exp(log_decay)[..., None] * state + outer(ops, b, read(ops, a, state)) + outer(ops, k, v)
    return state, read(ops, r, state)


def mamba2(ops, outer, read, state, x):
    """Mamba-2 (Dao and Gu, 2024). The heads share B and C."""
    c, b, u, log_decay, dt = x
    state = ops.exp(log_decay)[..., None] * state + outer(ops, b, dt * u)
    return state, read(ops, c, state)


def inputs(step, *shape):
    """`[T, B, heads, size]`, with 1 for an axis that is shared, in the ranges that such layers give."""
    scalar, shared = (*shape[:3], 1), (*shape[:2], 1, shape[3])

    def unit(shape=shape):
        return F.normalize(torch.randn(shape), dim=-1)

    def log_gate(shape):
        return F.logsigmoid(torch.randn(shape)) / 16

    v = torch.randn(shape)
    if step is mamba2:
        return unit(shared), unit(shared), v, log_gate(scalar), torch.rand(scalar)
    if step is rwkv7:
        removed = unit()
        return (
            unit(),
            unit(),
            v,
            -0.6 * (torch.randn(shape) - 2).sigmoid(),
            -removed,
            removed * torch.rand(shape),
        )
    if step is gla:
        return unit(), unit(), v, log_gate(shape)
    return unit(), unit(), v, log_gate(scalar), torch.rand(scalar)


def matrix_state(step, size, spelling, steps=2048, rows=2, width=512):
    heads = width // size
    outer, read = SPELLINGS[spelling]

    def model(ops, w, *xs):
        init = ops.zeros((rows, heads, size, size))
        if step is mlstm:
            init = init, ops.zeros((rows, heads, size)), ops.zeros((rows, heads, 1))
        return ops.scan(lambda state, x: step(ops, outer, read, state, x), init, xs)

    def in_chunks(chunk, batched):
        return lambda ops, w, *xs: getattr(chunked, step.__name__)(partial(chunked.run, chunk, batched), *xs)

    forms = {
        f"chunks of {chunk}" + ", batched" * batched: in_chunks(chunk, batched)
        for chunk in [chunk for chunk in CHUNKS if steps % chunk == 0] or [steps]
        for batched in (False, True)
    }
    batch = tuple(x.requires_grad_() for x in inputs(step, steps, rows, heads, size))
    peers = ("loop", "jax") * (steps * rows * width * size <= LOOP_ENTRIES) + ("specialised",)
    sizes = f"T {steps}, B {rows}, {heads} heads, {spelling}"
    return Workload(sizes, model, {}, [batch], forms, peers, memory=True)


# Each model, and each size, meets every spelling.
KINDS = {
    f"matrix-{step.__name__.replace('_', '-')}-{size}": partial(
        matrix_state, step, size, spelling=list(SPELLINGS)[(row + column) % 3]
    )
    for row, step in enumerate([gated_delta, gla, mlstm, rwkv7, mamba2])
    for column, size in enumerate([64, 128, 256])
}
