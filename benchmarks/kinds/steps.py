"""Steps with a vector state that use complex numbers, the whole batch, sparse matrices or Python itself."""

import torch
from torch.nn import functional as F

from benchmarks.kinds.workload import Workload, weights


def lru(steps=256, rows=16, width=32, size=64):
    """The Linear Recurrent Unit (Orvieto and others, 2023). S5 has the same step."""

    def model(ops, w, xs):
        decay = ops.exp(ops.complex(-ops.exp(w.nu - 3), w.theta))
        write, read = ops.complex(w.write_re, w.write_im), ops.complex(w.read_re, w.read_im)

        def step(h, p):
            h = decay * h + p
            return h, h

        init = ops.zeros((rows, size)) + 0j
        return ops.scan(step, init, xs, lambda x: (x + 0j) @ write, lambda h: (h @ read).real)

    def in_pairs(ops, w, xs):
        radius = ops.exp(-ops.exp(w.nu - 3))
        cos, sin = radius * ops.cos(w.theta), radius * ops.sin(w.theta)

        def step(state, x):
            re, im = state
            re, im = cos * re - sin * im + x @ w.write_re, sin * re + cos * im + x @ w.write_im
            return (re, im), re @ w.read_re - im @ w.read_im

        return ops.scan(step, (ops.zeros((rows, size)), ops.zeros((rows, size))), xs)

    write, read = (width, size), (size, width)
    w = weights(nu=size, theta=size, write_re=write, write_im=write, read_re=read, read_im=read)
    batch = (torch.randn(steps, rows, width),)
    return Workload(f"T {steps}, B {rows}, H {size}", model, w, [batch], {"real pairs": in_pairs})


def unitary(steps=200, rows=32, width=16, size=64):
    """A full unitary matrix and modReLU (Wisdom and others, 2016)."""

    def model(ops, w, xs):
        keep, write = ops.complex(w.keep_re, w.keep_im), ops.complex(w.write_re, w.write_im)

        def step(h, p):
            z = h @ keep + p
            h = ops.relu(abs(z) + w.bias) * z / (abs(z) + 1e-3)
            return h, h.real

        return ops.scan(step, ops.zeros((rows, size)) + 0j, xs, lambda x: (x + 0j) @ write)

    def in_pairs(ops, w, xs):
        def step(state, x):
            re, im = state
            re, im = (
                re @ w.keep_re - im @ w.keep_im + x @ w.write_re,
                re @ w.keep_im + im @ w.keep_re + x @ w.write_im,
            )
            modulus = ops.sqrt(re * re + im * im)
            scale = ops.relu(modulus + w.bias) / (modulus + 1e-3)
            re, im = scale * re, scale * im
            return (re, im), re

        return ops.scan(step, (ops.zeros((rows, size)), ops.zeros((rows, size))), xs)

    keep = torch.linalg.qr(torch.randn(size, size, dtype=torch.complex64)).Q
    given = {"keep_re": keep.real, "keep_im": keep.imag, "bias": -0.1 * torch.rand(size)}
    w = weights(write_re=(width, size), write_im=(width, size))
    w |= {name: value.contiguous().requires_grad_() for name, value in given.items()}
    batch = (torch.randn(steps, rows, width),)
    return Workload(f"T {steps}, B {rows}, H {size}", model, w, [batch], {"real pairs": in_pairs})


def batch_norm_lstm(steps=100, rows=64, width=32, size=100):
    """Recurrent batch normalisation (Cooijmans and others, 2017), with one set of running statistics."""
    gate_norm, cell_norm = (torch.nn.BatchNorm1d(n, affine=False) for n in (4 * size, size))

    def model(ops, w, xs):
        def step(state, p):
            h, c = state
            i, f, g, o = ops.chunk(p + w.gain * ops.batch_norm(gate_norm, h @ w.recurrent), 4, -1)
            c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
            h = ops.sigmoid(o) * ops.tanh(w.cell_gain * ops.batch_norm(cell_norm, c))
            return (h, c), h

        return ops.scan(step, (w.first, ops.zeros((rows, size))), xs, lambda x: x @ w.input)

    w = weights(input=(width, 4 * size), recurrent=(size, 4 * size), gain=4 * size, cell_gain=size)
    w["first"] = torch.randn(rows, size)  # equal rows would have no variance
    return Workload(f"T {steps}, B {rows}, H {size}", model, w, [(torch.randn(steps, rows, width),)])


def mc_lstm(steps=100, rows=32, width=8, size=16):
    """The mass-conserving LSTM (Hoedt and others, 2021), which scales its cells by the whole batch's mass."""

    def model(ops, w, mass, auxiliary):
        def step(c, x):
            mass, auxiliary = x
            features = ops.concatenate([mass, auxiliary, c / (abs(c).sum() + 1e-5)], -1)
            moves = ops.softmax((features @ w.redistribute).reshape(rows, size, size), -1)
            total = mass * ops.softmax(features @ w.input, -1) + (c[:, None] @ moves)[:, 0]
            leaving = ops.sigmoid(features @ w.output) * total
            return total - leaving, leaving

        return ops.scan(step, ops.zeros((rows, size)), (mass, auxiliary))

    features = 1 + width + size
    w = weights(input=(features, size), output=(features, size), redistribute=(features, size * size))
    batch = torch.rand(steps, rows, 1), torch.randn(steps, rows, width)
    return Workload(f"T {steps}, B {rows}, H {size}", model, w, [batch])


def reservoir(steps=100, rows=16, width=8, size=1000):
    """A leaky echo state network with ten connections a unit, whose input weights are trained."""

    def model(ops, w, xs):
        def step(h, p):
            h = 0.7 * h + 0.3 * ops.tanh(p + (w.reservoir @ h.T).T)
            return h, h

        return ops.scan(step, ops.zeros((rows, size)), xs, lambda x: x @ w.input)

    connections = 0.28 * torch.randn(size, size) * (torch.rand(size, size) < 10 / size)
    w = weights(input=(width, size)) | {"reservoir": connections.to_sparse_csr()}
    return Workload(f"T {steps}, B {rows}, H {size}", model, w, [(torch.randn(steps, rows, width),)])


def dcrnn(sparse, steps=12, rows=8, nodes=207, size=32):
    """A GRU whose products follow two steps of diffusion on a graph (Li, Yu, Shahabi and Liu, 2018)."""

    def model(ops, w, xs):
        def diffuse(x):
            if not sparse:
                return w.graph @ x
            return (w.graph @ x.swapaxes(0, 1).reshape(nodes, -1)).reshape(nodes, rows, -1).swapaxes(0, 1)

        def features(x, h):
            here = ops.concatenate([x, h], -1)
            near = diffuse(here)
            return ops.concatenate([here, near, 2 * diffuse(near) - here], -1)

        def step(h, x):
            r, u = ops.chunk(ops.sigmoid(features(x, h) @ w.gates), 2, -1)
            h = u * h + (1 - u) * ops.tanh(features(x, r * h) @ w.candidate)
            return h, h

        return ops.scan(step, ops.zeros((rows, nodes, size)), xs)

    graph = F.normalize(torch.eye(nodes) + (torch.rand(nodes, nodes) < 7 / nodes), p=1)
    w = weights(gates=(3 * (size + 2), 2 * size), candidate=(3 * (size + 2), size))
    w["graph"] = graph.to_sparse_csr() if sparse else graph
    sizes = f"T {steps}, B {rows}, {nodes} nodes of {size}"
    return Workload(sizes, model, w, [(torch.randn(steps, rows, nodes, 2),)])


def spiking(steps=200, rows=32, size=256):
    """Leaky integrate-and-fire. Halving is exact, so no contender's rounding moves a spike."""

    def step(v, current):
        v *= 0.5
        v += current
        rate = torch.sigmoid(4 * (v - 1))
        v[v > 1] -= 1
        assert torch.isfinite(v).all()
        return v, rate

    def model(ops, w, currents):
        return ops.scan(step, ops.zeros((rows, size)), currents)

    def in_jax(ops, w, currents):
        def step(v, current):
            v = 0.5 * v + current
            return ops.where(v > 1, v - 1, v), ops.sigmoid(4 * (v - 1))

        return ops.scan(step, ops.zeros((rows, size)), currents)

    batch = (torch.rand(steps, rows, size, requires_grad=True),)
    return Workload(f"T {steps}, B {rows}, H {size}", model, {}, [batch], jax_model=in_jax)


def slstm(steps=200, rows=16, width=32, size=64):
    """The sLSTM (Beck and others, 2024), whose stabiliser branches on whether this is the first step."""

    def branching(ops, n, i, kept):
        if torch.all(n == 0):
            return i
        return torch.maximum(i, kept)

    def selecting(ops, n, i, kept):
        return ops.where((n == 0).all(), i, ops.maximum(i, kept))

    def model(ops, w, xs, stabiliser=branching):
        def step(state, p):
            h, c, n, m = state
            i, f, z, o = ops.chunk(p + h @ w.recurrent, 4, -1)
            kept = m + ops.log_sigmoid(f)
            m = stabiliser(ops, n, i, kept)
            i, f = ops.exp(i - m), ops.exp(kept - m)
            c, n = f * c + i * ops.tanh(z), f * n + i
            h = ops.sigmoid(o) * c / n
            return (h, c, n, m), h

        return ops.scan(step, tuple(ops.zeros((rows, size)) for _ in range(4)), xs, lambda x: x @ w.input)

    w = weights(input=(width, 4 * size), recurrent=(size, 4 * size))
    sizes, batch = f"T {steps}, B {rows}, H {size}", (torch.randn(steps, rows, width),)
    return Workload(sizes, model, w, [batch], jax_model=lambda *given: model(*given, selecting))


def attention(first, steps=30, rows=16, size=64, lengths=range(20, 60)):
    """An epoch of a decoder with additive attention. JAX gets every memory padded to the longest."""

    def model(ops, w, xs, source, padding):
        memory = ops.tanh(source @ w.encode)
        keys = memory @ w.key

        def step(h, p):
            scores = ops.tanh(keys + (h @ w.query)[:, None]) @ w.score
            context = (ops.softmax(scores + padding, -1)[:, None] @ memory)[:, 0]
            h = ops.tanh(p + h @ w.recurrent + context @ w.context)
            return h, h

        return ops.scan(step, ops.zeros((rows, size)), xs, lambda x: x @ w.input)

    def batch(length):
        padding = torch.where(torch.arange(length) < torch.randint(10, length, (rows, 1)), 0, -1e9)
        return torch.randn(steps, rows, size), torch.randn(rows, length, size), padding

    def padded(xs, source, padding):
        extra = max(lengths) - source.shape[1]
        return xs, F.pad(source, (0, 0, 0, extra)), F.pad(padding, (0, extra), value=-1e9)

    square = dict.fromkeys(["encode", "key", "query", "input", "recurrent", "context"], (size, size))
    batches = [batch(lengths[place]) for place in torch.randperm(len(lengths))]
    sizes, w = f"T {steps}, B {rows}, H {size}, {len(lengths)} lengths", weights(**square, score=size)
    return Workload(sizes, model, w, batches, jax_batches=[padded(*b) for b in batches], first_call=first)


def fallback(steps=100, rows=16, size=64):
    """A step that cannot be fused because it appends to a list, beside the same step in a loop."""

    def model(ops, w, xs):
        history = []

        def step(h, x):
            h = torch.tanh(x @ w.input + h @ w.recurrent)
            history.append(h)
            return h, h

        return ops.scan(step, ops.zeros((rows, size)), xs)

    w, batch = weights(input=(size, size), recurrent=(size, size)), (torch.randn(steps, rows, size),)
    return Workload(f"T {steps}, B {rows}, H {size}", model, w, [batch], peers=("loop",))
