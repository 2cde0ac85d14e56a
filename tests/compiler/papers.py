"""Cells from papers, written as their authors' code writes them."""

import torch
from torch import nn
from torch.nn import functional as F

PAPERS = {}


def paper(function):
    PAPERS[function.__name__] = function
    return function


@paper
def slstm(make):
    heads, H = 2, make.H
    w, r = make.weight(H, 4 * heads * H), make.weight(4, heads, H, H)

    def step(state, x):
        h, c, n, m = state
        raw = (x @ w).view(len(x), 4, heads, H) + torch.einsum("bhd,ghde->bghe", h, r)
        i, f, z, o = raw.unbind(1)
        new_m = torch.max(F.logsigmoid(f) + m, i)
        i, f = torch.exp(i - new_m), torch.exp(F.logsigmoid(f) + m - new_m)
        c, n = f * c + i * z.tanh(), f * n + i
        h = o.sigmoid() * c / n
        return (h, c, n, new_m), h.flatten(1)

    h, c, n, m = (make(make.B, heads, H) for _ in range(4))
    return step, (h, c, n.exp(), m), make.xs()


@paper
def mlstm(make):
    heads, H = 2, make.H
    w, gates = make.weight(H, 3 * heads * H), make.weight(H, 2 * heads)

    def step(state, x):
        memory, n = state
        q, k, v = (x @ w).view(-1, heads, 3 * H, 1).chunk(3, 2)
        i, f = (x @ gates).view(-1, heads, 2, 1).sigmoid().split(1, 2)
        memory, n = f * memory + i * (k @ v.mT), f * n + i * k
        return (memory, n), (q.mT @ memory / torch.maximum((q.mT @ n).abs(), torch.exp(-i))).squeeze(2)

    return step, (make(make.B, heads, H, H), make(make.B, heads, H, 1)), make.xs()


@paper
def mamba(make):
    H, N = make.H, 4
    log_a, w, skip, kernel = make(H, N), make.weight(H, H + 2 * N), make(H), make(H, 1, 3)

    def step(state, x):
        window, h = state
        window = torch.roll(window, -1, -1)
        window[:, :, -1] = x
        x = F.silu(torch.sum(window * kernel.squeeze(1), -1))
        dt, b, c = (x @ w).split([H, N, N], -1)
        dt = F.softplus(dt)
        h = h * torch.einsum("bd,dn->bdn", dt, -log_a.exp()).exp() + torch.einsum("bd,bn,bd->bdn", dt, b, x)
        return (window, h), torch.einsum("bdn,bn->bd", h, c) + skip * x

    return step, (make(make.B, H, 3), make(make.B, H, N)), make.xs()


@paper
def rwkv(make):
    decay, bonus, mix, w = make(make.H), make(make.H), make(make.H), make.weight(make.H, 2 * make.H)

    def step(state, x):
        before, a, b, p = state
        k, v = (torch.lerp(before, x, mix.sigmoid()) @ w).chunk(2, 1)
        top = torch.maximum(p, bonus + k)
        old, new = (p - top).exp(), (bonus + k - top).exp()
        y = (old * a + new * v) / (old * b + new)
        top = torch.maximum(p - decay.exp(), k)
        old, new = (p - decay.exp() - top).exp(), (k - top).exp()
        return (x, old * a + new * v, old * b + new, top), y

    zeros = make.fixed(make.B, make.H, scale=0)
    return step, (zeros, zeros, zeros, zeros - 1e30), make.xs()


@paper
def ordered_neurons_with_mogrifier(make):
    H = make.H
    q, r, gates = make.weight(H, H), make.weight(H, H), make.module(nn.Linear(2 * H, 6 * H))

    def step(state, x):
        h, c = state
        for _ in range(2):
            x = 2 * torch.sigmoid(h @ q) * x
            h = 2 * torch.sigmoid(x @ r) * h
        forget, write, i, f, g, o = gates(torch.hstack([x, h])).chunk(6, 1)
        forget, write = forget.softmax(-1).cumsum(-1), 1 - write.softmax(-1).cumsum(-1)
        both = forget * write
        c = (f.sigmoid() * both + forget - both) * c + (i.sigmoid() * both + write - both) * g.tanh()
        return (o.sigmoid() * c.tanh(), c), (c, 1 - forget.mean(-1))

    return step, (make.state(), make.state()), make.xs()


@paper
def neural_turing_machine(make):
    H, N = make.H, 5
    head = make.module(nn.Linear(H, 3 * H + 6))

    def step(state, x):
        memory, before = state
        key, erase, add, beta, gate, gamma, shift = head(x).split([H, H, H, 1, 1, 1, 3], 1)
        content = (F.softplus(beta) * F.cosine_similarity(memory, key.unsqueeze(1), dim=-1)).softmax(1)
        gated = gate.sigmoid() * content + (1 - gate.sigmoid()) * before
        wrapped = torch.cat([gated[:, -1:], gated, gated[:, :1]], 1).unfold(1, 3, 1)
        sharp = (wrapped * shift.softmax(1).unsqueeze(1)).sum(-1) ** (1 + F.softplus(gamma))
        w = F.normalize(sharp, p=1)
        memory = memory * (1 - w.unsqueeze(-1) @ erase.sigmoid().unsqueeze(1)) + w[..., None] * add[:, None]
        return (memory, w), torch.matmul(w.unsqueeze(1), memory).squeeze(1)

    return step, (make(make.B, N, H), make(make.B, N).softmax(1)), make.xs()


@paper
def allocation_in_a_neural_computer(make):
    def step(usage, x):
        ranked, order = usage.sort(dim=1)
        before = torch.cumprod(torch.cat([torch.ones_like(ranked[:, :1]), ranked], 1), 1)[:, :-1]
        write = torch.zeros_like(usage).scatter(1, order, (1 - ranked) * before) * x.sigmoid()
        return usage + write - usage * write, write

    return step, make.state().sigmoid(), make.xs()


@paper
def legendre_memory_with_oscillators(make):
    H = make.H
    a, b = make.fixed(H, H, scale=0.3), make.fixed(H, 1)
    encode, w = make.weight(1, 2 * H), make.weight(H, 3 * H)

    def step(state, x):
        y, z, m = state
        m = F.linear(m, a) + F.linear(F.linear(torch.cat((x, y), 1), encode), b)
        z = z + 0.04 * (torch.tanh(F.linear(torch.cat((m, z, y), 1), w)) - 2.7 * y - 4.7 * z)
        return (y + 0.04 * z, z, m), y

    return step, (make.state(), make.state(), make.state()), make.xs()


@paper
def independent_mechanisms(make):
    units, H = 4, make.H
    w, query = make.weight(units, H, H), make.weight(units, H)

    def step(h, x):
        scores = (h * query).sum(-1) + x[:, :1]
        active = torch.zeros(scores.shape, dtype=h.dtype, device=h.device)
        rows = torch.arange(len(h), device=h.device)[:, None]
        active[rows, scores.topk(2, dim=1).indices] = 1
        new = torch.bmm(h.permute(1, 0, 2), w).permute(1, 0, 2).add(x[:, None]).tanh()
        return active[..., None] * new + (1 - active[..., None]) * h, active

    return step, make(make.B, units, H), make.xs()
