"""Steps that must fuse. Each takes a `Maker` and returns `(step, init, xs)`."""

import torch
from torch.nn import functional as F

import recurra

STEPS = {}


def case(function):
    STEPS[function.__name__] = function
    return function


def same(update):
    def step(h, x):
        h = update(h, x)
        return h, h

    return step


@case
def elman(make):
    w, u, b = make.weight(make.H, 3), make.weight(make.H, make.H), make(make.H)
    return same(lambda h, x: torch.tanh(F.linear(x, w, b) + h @ u)), make.state(), make.xs(3)


@case
def torch_lstm(make):
    cell = make.module(torch.nn.LSTMCell(5, make.H))

    def step(state, x):
        state = cell(x, state)
        return state, state

    return step, (make.state(), make.state()), make.xs(5)


@case
def torch_gru(make):
    cell = make.module(torch.nn.GRUCell(1, make.H))
    return same(lambda h, x: cell(x, h)), make.state(), make.xs(1)


@case
def dependent_products(make):
    H = make.H
    a, b, c, out = make.weight(H, 2 * H), make.weight(2 * H, H), make.weight(H, H), make.weight(H, 4)

    def step(m, x):
        m = 0.5 * torch.tanh(x @ a + m @ a) @ b + 0.4 * m @ c.T
        return m, (m @ out).log_softmax(-1)

    return step, make.state(), make.xs()


@case
def joined_and_sliced(make):
    H = make.H
    w = make.weight(H + 2, 3 * H)

    def update(h, x):
        gates = torch.cat([x, h], 1) @ w
        return gates[:, :H].sigmoid() * h + gates[:, H : 2 * H].tanh() * gates[:, -H:].sigmoid()

    return same(update), make.state(), make.xs(2)


@case
def layer_norm_lstm(make):
    H = make.H
    w, u, gain, shift = make.weight(4, 4 * H), make.weight(H, 4 * H), make(4 * H), make(4 * H)

    def step(state, x):
        h, c = state
        i, f, g, o = (
            F.layer_norm(h @ u, (4 * H,), gain, shift) + F.rms_norm(x @ w, (4 * H,), eps=0.1)
        ).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * F.layer_norm(c, (H,), eps=0.1).tanh()
        return (h, c), h

    return step, (make.state(), make.state()), make.xs(4)


@case
def no_product(make):
    a = make(make.H)
    return same(lambda h, x: a.sigmoid() * h + x), make.fixed(make.B, make.H), make.xs()


@case
def derived_weights(make):
    H = make.H
    w, skew, mask = make.weight(H, 2 * H), make.weight(H, H), make.fixed(H, H) > 0

    def update(h, x):
        return torch.tanh(
            h @ (w[:, :H] * mask) + x @ w[:, H:].T + h @ torch.matrix_exp(skew - skew.T) * 0.3 + h @ skew
        )

    return same(update), make.state(), make.xs()


@case
def block_diagonal(make):
    heads, H = 3, make.H
    w, whole = make.weight(heads, H, H), make.weight(heads, H, H)

    def update(h, x):
        mixed = torch.einsum("bgi,gij->bgj", h.view(-1, heads, H), w).reshape(h.shape)
        return torch.tanh(mixed + x @ torch.block_diag(*whole))

    return same(update), make(make.B, heads * H), make.xs(heads * H)


@case
def weight_on_the_left(make):
    w, v = make.weight(make.H, make.H), make(make.H)
    return same(lambda h, x: torch.tanh((w @ h.T).T + x * (h @ v)[:, None] * 0.1)), make.state(), make.xs()


@case
def fast_weights(make):
    H = make.H
    w = make.weight(H, 3 * H)

    def step(memory, x):
        q, k, v = (x @ w).chunk(3, -1)
        k = F.normalize(k, dim=-1)
        memory = 0.9 * memory + (v - torch.bmm(memory, k[..., None])[..., 0])[:, :, None] * k[:, None]
        return memory, torch.einsum("bi,bij->bj", q, memory)

    return step, make(make.B, H, H), make.xs()


@case
def matrix_state_times_weight(make):
    w = make.weight(make.H, make.H)
    return same(lambda m, x: torch.tanh(m @ w + x[:, None])), make(make.B, 3, make.H), make.xs()


@case
def attention(make):
    H = make.H
    memory, keys, v, w = make(make.B, 6, H), make.weight(H, H), make(H), make.weight(2 * H, H)
    hidden = make.integers(3, make.B, 6) == 0
    hidden[:, 0] = False

    def update(h, x):
        scores = torch.tanh(memory @ keys + h[:, None]) @ v + (memory @ x[..., None])[..., 0] * 0.2
        context = (scores.masked_fill(hidden, -torch.inf).softmax(-1)[:, None] @ memory)[:, 0]
        return torch.tanh(torch.cat([context, h], -1) @ w)

    return same(update), make.state(), make.xs()


@case
def multi_head_attention(make):
    memory = make(4, make.B, 2, make.H)

    def update(h, x):
        keys = memory.permute(1, 2, 0, 3)
        return F.scaled_dot_product_attention((h + x[:, None])[:, :, None], keys, keys)[:, :, 0]

    return same(update), make(make.B, 2, make.H), make.xs()


@case
def embedding(make):
    table, scalars = make.weight(11, make.H), make(11)

    def step(h, tokens):
        h = torch.tanh(
            h * scalars[tokens, None] + F.embedding(tokens, table, padding_idx=2) + table[tokens - 5]
        )
        return h, (h @ table.T * F.one_hot(tokens, 11), (h @ table.T).gather(1, tokens[:, None]))

    return step, make.state(), make.integers(11, make.T, make.B)


@case
def greedy_decoder(make):
    table = make(9, make.H)

    def step(state, x):
        h = torch.tanh(state["h"] + table[state["token"]] + x)
        best, token = (h @ table.T).max(-1)
        return {"token": token, "h": h}, [token, best, None]

    return step, {"h": make.state(), "token": make.integers(9, make.B)}, make.xs()


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, potential, width, slope):
        ctx.save_for_backward(potential, slope)
        ctx.width = width
        return (potential > 0).to(potential.dtype)

    @staticmethod
    def backward(ctx, grad):
        potential, slope = ctx.saved_tensors
        surrogate = grad.clone()
        surrogate[potential.abs() > 2] = 0
        return (
            surrogate / (1 + ctx.width * slope.exp() * potential.abs()) ** 2,
            None,
            (grad * potential).sum(0),
        )


@case
def spiking(make):
    w, slope = make.weight(make.H, make.H), make(make.H)

    def step(v, x):
        spikes = Spike.apply(v - 0.3, 2.0, slope)
        return 0.9 * v * (1 - spikes.detach()) + x + spikes @ w, spikes

    return step, make.state(), make.xs()


@case
def detached(make):
    w = make.weight(make.H, make.H)

    def update(h, x):
        with torch.no_grad():
            scale = h.abs().amax(-1, keepdim=True) + 1
        return torch.tanh(h.detach() @ w + h.data * x + h / scale)

    return same(update), make.state(), make.xs()


@case
def clockwork(make):
    H = make.H
    fast, slow, inputs, bias = make.weight(2 * H, H), make.weight(H, H), make.weight(H, H), make(H)

    def step(state, x):
        a, b, clock = state
        b = recurra.every(3, clock, lambda: torch.tanh(b @ slow + x @ inputs + bias), b)
        a = recurra.every(1, clock, lambda: torch.tanh(torch.cat([a, b], 1) @ fast + x), a)
        return (a, b, clock + 1), a + b

    return step, (make.state(), make.state(), make.integers(5, make.B)), make.xs()


@case
def integers_and_flags(make):
    def step(state, x):
        h, count, seen = state
        value, flag, small = x
        count = count + flag + small % 3 - small // 2
        h = torch.where(flag[:, None] | ~seen[:, None], h.clamp(-0.5, 0.7) + value, h * count[:, None] * 0.1)
        return (h, count, seen ^ flag), ((h > 0).sum(-1), (h * 3).int(), (h < 0).any(-1), h.double().sum(-1))

    init = make.state(), make.integers(4, make.B), make.integers(2, make.B).bool()
    return (
        step,
        init,
        (make.xs(), make.integers(2, make.T, make.B).bool(), make.integers(9, make.T, make.B).int() - 4),
    )


@case
def written_in_place(make):
    H = make.H

    def update(h, x):
        out = torch.zeros(len(h), 2 * H + 1, dtype=h.dtype, device=h.device)
        out[:, ::2] = F.pad(h, (1, 0), value=0.5)
        out[:, 1::2] += x
        copy = out.clone()
        copy[:, :H] *= 0.5
        return copy.tanh()[:, 1 : H + 1] + out[:, ::2][:, :H] * 0.1

    return same(update), make.state(), make.xs()


@case
def rearranged(make):
    order = torch.argsort(make.fixed(make.H))

    def update(h, x):
        both = torch.stack([h.flip(1), x.roll(2, 1)])
        return torch.tanh(
            both.mean(0) + h[:, order] + x.softmax(1).cumsum(1) + both[1].repeat(1, 2)[:, 1 : make.H + 1]
        )

    return same(update), make.state(), make.xs()


@case
def statistics(make):
    def step(h, x):
        h = torch.tanh(h + x)
        wide = torch.cat([h, x], 1)
        norms = wide.norm(dim=1), wide.norm(p=1, dim=1), F.group_norm(wide, 2, eps=0.1)
        return h, (wide.var(1), wide.std(1), wide.logsumexp(1), h.amin(1), wide.argmin(1), *norms)

    return step, make.state(), make.xs()


@case
def pass_through(make):
    constant = make(make.B, 2)
    return (
        lambda s, x: ((s[1], s[0], x, s[3]), (x, constant, s[0], s[0])),
        tuple(make.state() for _ in range(4)),
        make.xs(),
    )


@case
def no_input(make):
    w = make.weight(make.H, make.H)
    return (
        same(lambda h, x: torch.tanh(torch.cat([h, x], 1) @ w)),
        make.state(),
        make.fixed(make.T, make.B, 0),
    )


@case
def no_state(make):
    w = make.weight(make.H, 3)
    return lambda _, x: (None, (x @ w).relu()), None, make.xs()


@case
def repeated_indices(make):
    def step(h, inputs):
        x, k = inputs
        put = h.clone()
        put[torch.arange(len(h), device=h.device)[:, None], k] = x[:, :4]
        wide = torch.stack([h, x], 1)
        ys = (
            put,
            h.index_copy(1, places, x[:, :4]),
            wide.scatter(2, k[:, None], torch.stack([x, h, x], 1).detach()),
            k.scatter(1, k, k.flip(1) * 7 + 1),
            (h > 0).scatter(1, k, x > 0),
            h.scatter(1, k, 2.5),
        )
        return torch.tanh(h.scatter(1, k, x[:, :4]) + x), ys

    places = make.integers(2, 4)
    return step, make.state(), (make.xs(), make.integers(3, make.T, make.B, 4))


@case
def flipped_products(make):
    first, second = (make.module(torch.nn.Linear(make.H, make.H)) for _ in range(2))
    gain, square = make(make.H), make(2, make.H)

    def step(h, x):
        h = torch.tanh(second(first(h + x).flip(1)) + (x + gain).flip(1))
        return h, (h[:, None] + square).flip(1, 2)

    return step, make.state(), make.xs()


@case
def validated(make):
    w = make.weight(make.H, make.H)

    def step(h, x):
        h = torch.tanh(h @ w + x)
        return h, torch.distributions.Normal(h, h.exp()).log_prob(x) + torch.distributions.Categorical(
            logits=h
        ).entropy()[:, None]

    return step, make.state(), make.xs()
