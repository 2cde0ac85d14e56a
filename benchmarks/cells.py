"""Each cell's mathematics, written once for torch and JAX.

To add a cell, write its `update` and its line in `CELLS`. `ops` is `torch` or JAX behind the few names of
`TorchOps`; `w` holds the weights; `p` is the input's share of the step, which peers compute outside the loop.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch.nn import functional as F


class TorchOps:
    tanh, sigmoid, relu, exp = torch.tanh, torch.sigmoid, torch.relu, torch.exp
    maximum, linear = torch.maximum, F.linear

    @staticmethod
    def chunk(x, count):
        return x.chunk(count, -1)

    @staticmethod
    def layer_norm(x, gain, shift=None):
        return F.layer_norm(x, (int(x.shape[-1]),), gain, shift)


def affine(ops, w, x):
    return ops.linear(x, w.input, w.input_bias)


@dataclass(frozen=True)
class Cell:
    update: Callable  # (ops, w, state, p) -> state; the output is the state's first member
    shapes: Callable  # (I, H) -> {name: shape}; `input` is the matrix that meets x
    states: int = 1  # how many [B, H] tensors the state holds
    project: Callable = affine  # (ops, w, x) -> p
    native: str | None = None  # its layer in torch.nn, whose parameters come in the order of `shapes`
    shipped: str | None = None  # its name in recurra.nn.CELLS, likewise

    def named(self, weights):
        return SimpleNamespace(**dict(zip(self.shapes(1, 1), weights, strict=True)))


def torch_layout(gates):
    return lambda i, h: {
        "input": (gates * h, i),
        "recurrent": (gates * h, h),
        "input_bias": (gates * h,),
        "recurrent_bias": (gates * h,),
    }


def both_biases(ops, w, x):
    return ops.linear(x, w.input, w.input_bias + w.recurrent_bias)


def rnn(ops, w, state, p):
    return [ops.tanh(p + ops.linear(state[0], w.recurrent))]


def gru(ops, w, state, p):
    (h,) = state
    pr, pz, pn = ops.chunk(p, 3)
    hr, hz, hn = ops.chunk(ops.linear(h, w.recurrent, w.recurrent_bias), 3)
    n = ops.tanh(pn + ops.sigmoid(pr + hr) * hn)
    return [n + ops.sigmoid(pz + hz) * (h - n)]


def lstm(ops, w, state, p):
    h, c = state
    i, f, g, o = ops.chunk(p + ops.linear(h, w.recurrent), 4)
    c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
    return [ops.sigmoid(o) * ops.tanh(c), c]


def lmn(ops, w, state, p):
    hidden = ops.tanh(p + ops.linear(state[0], w.read))
    return [ops.linear(hidden, w.write, w.write_bias) + ops.linear(state[0], w.keep)]


def lmn_shapes(i, h):
    square = (h, h)
    return {
        "input": (h, i),
        "input_bias": (h,),
        "read": square,
        "write": square,
        "write_bias": (h,),
        "keep": square,
    }


def ln_lstm(ops, w, state, p):
    h, c = state
    i, f, g, o = ops.chunk(p + ops.layer_norm(ops.linear(h, w.recurrent), w.recurrent_gain), 4)
    c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
    return [ops.sigmoid(o) * ops.tanh(ops.layer_norm(c, w.cell_gain, w.cell_shift)), c]


def ln_lstm_project(ops, w, x):
    return ops.layer_norm(ops.linear(x, w.input), w.input_gain, w.input_shift)


def ln_lstm_shapes(i, h):
    gates = dict.fromkeys(["input_gain", "input_shift", "recurrent_gain"], (4 * h,))
    return {"input": (4 * h, i), "recurrent": (4 * h, h), **gates, "cell_gain": (h,), "cell_shift": (h,)}


def lem(ops, w, state, p):
    """Long Expressive Memory (Rusch, Mishra, Erichson and Mahoney, 2022)."""
    y, z = state
    p_fast, p_slow, p_z, p_y = ops.chunk(p, 4)
    y_fast, y_slow, y_z = ops.chunk(ops.linear(y, w.recurrent), 3)
    z = z + ops.sigmoid(p_fast + y_fast) * (ops.tanh(p_z + y_z) - z)
    return [y + ops.sigmoid(p_slow + y_slow) * (ops.tanh(p_y + ops.linear(z, w.coupling)) - y), z]


def lem_shapes(i, h):
    return {"input": (4 * h, i), "input_bias": (4 * h,), "recurrent": (3 * h, h), "coupling": (h, h)}


def slstm(ops, w, state, p):
    """The sLSTM of xLSTM (Beck and others, 2024): exponential gates, a normaliser and a stabiliser."""
    h, c, n, m = state
    i, f, z, o = ops.chunk(p + ops.linear(h, w.recurrent), 4)
    top = ops.maximum(f + m, i)
    i, f = ops.exp(i - top), ops.exp(f + m - top)
    c, n = f * c + i * ops.tanh(z), f * n + i
    return [ops.sigmoid(o) * c / n, c, n, top]


def slstm_shapes(i, h):
    return {"input": (4 * h, i), "input_bias": (4 * h,), "recurrent": (4 * h, h)}


def indrnn(ops, w, state, p):
    """IndRNN (Li, Li, Cook, Zhu and Gao, 2018), in its tanh form: no product of the state."""
    return [ops.tanh(p + w.recurrent * state[0])]


def indrnn_shapes(i, h):
    return {"input": (h, i), "input_bias": (h,), "recurrent": (h,)}


CELLS = {
    "rnn": Cell(rnn, torch_layout(1), project=both_biases, native="RNN"),
    "gru": Cell(gru, torch_layout(3), native="GRU"),
    "lstm": Cell(lstm, torch_layout(4), states=2, project=both_biases, native="LSTM"),
    "lmn": Cell(lmn, lmn_shapes, shipped="lmn"),
    "ln_lstm": Cell(ln_lstm, ln_lstm_shapes, states=2, project=ln_lstm_project, shipped="ln_lstm"),
    "lem": Cell(lem, lem_shapes, states=2),
    "slstm": Cell(slstm, slstm_shapes, states=4),
    "indrnn": Cell(indrnn, indrnn_shapes),
}
