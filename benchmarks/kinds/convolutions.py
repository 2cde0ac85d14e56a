"""Steps with a convolution, from those that it dominates to those where it is a small part."""

import torch

from benchmarks.kinds.workload import Workload, weights


def conv_lstm(steps=10, rows=4, channels=32, side=32):
    """Shi and others, 2015. JAX unrolls it, since XLA's convolutions are far slower inside a loop."""

    def model(ops, w, frames):
        def step(state, x):
            h, c = state
            gates = ops.conv2d(ops.concatenate([x, h], 1), w.kernel, padding=1) + w.bias[:, None, None]
            i, f, g, o = ops.chunk(gates, 4, 1)
            c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
            h = ops.sigmoid(o) * ops.tanh(c)
            return (h, c), h

        return ops.scan(step, tuple(ops.zeros((rows, channels, side, side)) for _ in range(2)), frames)

    w = weights(kernel=(4 * channels, 1 + channels, 3, 3), bias=4 * channels)
    sizes = f"T {steps}, B {rows}, {channels} × {side} × {side}"
    return Workload(sizes, model, w, [(torch.randn(steps, rows, 1, side, side),)], jax_unrolls=True)


def conv_gru(steps=50, rows=8, channels=8, side=8):
    """Ballas, Yao, Pal and Courville, 2016."""

    def model(ops, w, frames):
        def step(h, x):
            r, u = ops.chunk(ops.sigmoid(ops.conv2d(ops.concatenate([x, h], 1), w.gates, padding=1)), 2, 1)
            h = u * h + (1 - u) * ops.tanh(ops.conv2d(ops.concatenate([x, r * h], 1), w.candidate, padding=1))
            return h, h

        return ops.scan(step, ops.zeros((rows, channels, side, side)), frames)

    w = weights(gates=(2 * channels, 1 + channels, 3, 3), candidate=(channels, 1 + channels, 3, 3))
    sizes = f"T {steps}, B {rows}, {channels} × {side} × {side}"
    return Workload(sizes, model, w, [(torch.randn(steps, rows, 1, side, side),)])


def location_attention(steps=100, rows=8, length=60, size=64):
    """Tacotron 2's attention: 32 filters of 31 over the last and the summed alignments."""

    def model(ops, w, xs, memory):
        keys = memory @ w.key

        def step(state, p):
            h, alignment, total = state
            location = ops.conv1d(ops.stack([alignment, total], 1), w.filters, padding=15).mT @ w.location
            alignment = ops.softmax(ops.tanh(keys + location + (h @ w.query)[:, None]) @ w.score, -1)
            h = ops.tanh(p + h @ w.recurrent + (alignment[:, None] @ memory)[:, 0] @ w.context)
            return (h, alignment, total + alignment), h

        init = ops.zeros((rows, size)), ops.zeros((rows, length)), ops.zeros((rows, length))
        return ops.scan(step, init, xs, lambda x: x @ w.input)

    square = dict.fromkeys(["key", "query", "input", "recurrent", "context"], (size, size))
    w = weights(**square, filters=(32, 2, 31), location=(32, size), score=size)
    batch = torch.randn(steps, rows, size), torch.randn(rows, length, size, requires_grad=True)
    return Workload(f"T {steps}, B {rows}, H {size}, memory of {length}", model, w, [batch])


def ntm(steps=40, rows=16, slots=128, width=20, size=100):
    """A Neural Turing Machine with one head (Graves and others, 2014). Each row has its own shift."""

    def model(ops, w, xs, memory, focus):
        def norm(x):
            return ops.sqrt((x * x).sum(-1) + 1e-6)

        def step(state, p):
            h, memory, focus = state
            h = ops.tanh(p + h @ w.recurrent + (focus[:, None] @ memory)[:, 0] @ w.read)
            key, erase, add = ops.chunk(h @ w.vectors, 3, -1)
            strength, gate, sharpness = ops.chunk(h @ w.scalars, 3, -1)
            cosine = (memory @ key[..., None])[..., 0] / (norm(memory) * norm(key)[:, None])
            focus = focus + ops.sigmoid(gate) * (ops.softmax(ops.softplus(strength) * cosine, -1) - focus)
            ring = ops.concatenate([focus[:, -1:], focus, focus[:, :1]], -1)
            focus = ops.conv1d(ring[None], ops.softmax(h @ w.shift, -1)[:, None], groups=rows)[0]
            focus = focus ** (1 + ops.softplus(sharpness))
            focus = focus / focus.sum(-1)[:, None]
            memory = memory + focus[..., None] * (add[:, None] - memory * ops.sigmoid(erase)[:, None])
            return (h, memory, focus), h

        return ops.scan(step, (ops.zeros((rows, size)), memory, focus), xs, lambda x: x @ w.input)

    heads = {"vectors": (size, 3 * width), "scalars": (size, 3), "shift": (size, 3)}
    w = weights(input=(8, size), recurrent=(size, size), read=(width, size), **heads)
    batch = torch.randn(steps, rows, 8), torch.randn(rows, slots, width), torch.randn(rows, slots).softmax(-1)
    return Workload(f"T {steps}, B {rows}, {slots} slots of {width}", model, w, [batch])
