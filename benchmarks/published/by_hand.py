"""Steps written for `recurra.scan` from the papers' equations, with the libraries' weights."""

import torch
from torch.nn.functional import softplus

import recurra


def cfc(model, x):
    """Closed-form continuous-time network (Hasani and others, 2022), with unit time steps."""
    cell = model.rnn_cell

    def step(h, x):
        z = cell.backbone(torch.cat([x, h], 1))
        gate = torch.sigmoid(cell.time_a(z) + cell.time_b(z))
        h = (1 - gate) * torch.tanh(cell.ff1(z)) + gate * torch.tanh(cell.ff2(z))
        return h, h

    h, ys = recurra.scan(step, x.new_zeros(len(x), model.state_size), x.transpose(0, 1), backend="compiled")
    return ys.transpose(0, 1), h


def ltc(model, x, unfolds=6, epsilon=1e-8):
    """Liquid time-constant network (Hasani and others, 2021), with the paper's fused Euler solver."""
    p = model.rnn_cell
    capacitance, leak = softplus(p.cm) * unfolds, softplus(p.gleak)
    sensory, recurrent = softplus(p.sensory_w) * p.sensory_sparsity_mask, softplus(p.w) * p.sparsity_mask

    def synapses(source, weight, steepness, midpoint, reversal):
        conductance = weight * torch.sigmoid(steepness * (source[:, :, None] - midpoint))
        return (conductance * reversal).sum(1), conductance.sum(1)

    def step(v, x):
        drive, load = synapses(x, sensory, p.sensory_sigma, p.sensory_mu, p.sensory_erev)
        drive, load = drive + leak * p.vleak, load + leak + capacitance + epsilon
        for _ in range(unfolds):
            current, conductance = synapses(v, recurrent, p.sigma, p.mu, p.erev)
            v = (capacitance * v + drive + current) / (load + conductance)
        return v, v

    xs = (x * p.input_w + p.input_b).transpose(0, 1)
    v, vs = recurra.scan(step, x.new_zeros(len(x), model.state_size), xs, backend="compiled")
    return vs.transpose(0, 1)[..., : p.motor_size] * p.output_w + p.output_b, v


def delta_rule(_, q, k, v, beta):
    """The delta rule of fast weight programmers (Schlag, Irie and Schmidhuber, 2021)."""

    def step(memory, inputs):
        q, k, v, beta = inputs
        error = v - (k[..., None] * memory).sum(-2)
        memory = memory + k[..., None] * (beta[..., None] * error)[..., None, :]
        return memory, (q[..., None] * memory).sum(-2)

    rows, heads, _, width = q.shape
    xs = [x.movedim(2, 0) for x in (q * width**-0.5, k, v, beta)]
    memory, ys = recurra.scan(step, q.new_zeros(rows, heads, width, v.shape[-1]), xs, backend="compiled")
    return ys.movedim(0, 2), memory


def hgrn(_, x, log_forget):
    """The recurrence of the hierarchically gated network (Qin, Yang and Zhong, 2023)."""

    def step(h, inputs):
        h = inputs[1].exp() * h + inputs[0]
        return h, h

    xs = x.transpose(0, 1), log_forget.transpose(0, 1)
    return recurra.scan(step, torch.zeros_like(x[:, 0]), xs, backend="compiled")[1].transpose(0, 1)
