"""JAX's `lax.scan` under `jit`."""

import os
from types import SimpleNamespace

import torch

from benchmarks.case import UnsupportedError


def contender(case):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave GPU memory for the others
    import jax

    try:
        device = jax.devices(torch.device(case.device).type)[torch.device(case.device).index or 0]
    except RuntimeError as error:
        raise UnsupportedError("no device") from error
    cell, ops = case.cell, _ops(case.bfloat16)

    def forward(weights, init, xs, mask):
        w = cell.named(weights)

        def step(state, p):
            state = cell.update(ops, w, state, p)
            return state, state[0]

        ys = jax.lax.scan(step, init, cell.project(ops, w, xs))[1]
        return ys if mask is None else ys * mask

    @jax.jit
    def run(weights, init, xs, mask, incoming):
        if not case.training:
            return [forward(weights, init, xs, mask)]
        ys, backward = jax.vjp(lambda weights: forward(weights, init, xs, mask), weights)
        return [ys, *backward(incoming)[0]]

    tensors = case.weights, case.init, case.xs, case.mask, case.incoming
    arguments = jax.tree.map(lambda tensor: jax.device_put(tensor.numpy(force=True), device), tensors)
    return lambda: jax.block_until_ready(run(*arguments))


def _ops(bfloat16):
    import jax
    import jax.numpy as jnp

    def linear(x, weight, bias=None):
        if bfloat16:
            x, weight = x.astype(jnp.bfloat16), weight.astype(jnp.bfloat16)
        product = jnp.matmul(x, weight.T, preferred_element_type=jnp.float32)
        return product if bias is None else product + bias

    def layer_norm(x, gain, shift=None):
        scaled = jax.nn.standardize(x, epsilon=1e-5) * gain
        return scaled if shift is None else scaled + shift

    return SimpleNamespace(
        tanh=jnp.tanh,
        sigmoid=jax.nn.sigmoid,
        relu=jax.nn.relu,
        exp=jnp.exp,
        maximum=jnp.maximum,
        linear=linear,
        chunk=lambda x, count: jnp.split(x, count, -1),
        layer_norm=layer_norm,
    )
