"""The recurrences of `matrix_states.py` as matrix products over chunks of steps, in plain PyTorch.

Each form has two parts. `prepare` needs no state, and sees `[..., C, size]` tensors for a chunk of C steps.
`advance` takes the state at the chunk's start, and returns the next and the chunk's outputs.
"""

import torch


def run(chunk, batched, prepare, advance, xs, state=None):
    """If `batched`, all chunks are prepared at once: fewer calls, but on tensors that outgrow the caches."""
    xs = [x.unflatten(0, (-1, chunk)).movedim(1, -2) for x in xs]  # [chunks, B, heads, C, size]
    if batched:
        chunks = _unbound(prepare(*(x.contiguous() for x in xs)))
    else:
        chunks = (prepare(*(x.contiguous() for x in each)) for each in _unbound(xs))
    state, ys = _zero_state(xs[2]) if state is None else state, []
    for prepared in chunks:
        state, y = advance(state, *prepared)
        ys.append(y.movedim(-2, 0))
    return torch.cat(ys)


def _unbound(tensors):
    return zip(*(tensor.unbind() for tensor in tensors), strict=True)


def _zero_state(v):
    return v.new_zeros(*v.shape[1:3], v.shape[-1], v.shape[-1])


def _scalar_decays(log_decay):
    """The decay from the chunk's start to each step, between each two steps, and from each to the end."""
    total = log_decay.cumsum(-2)
    return total.exp(), (total - total.mT).tril().exp().tril(), (total[..., -1:, :] - total).exp()


def _inverse(lower):
    """Of the identity plus the part of `lower` below its diagonal."""
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype)
    return torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)


def mamba2(run, *xs):
    def prepare(c, b, u, log_decay, dt):
        since, between, until = _scalar_decays(log_decay)
        return c, b, u * (dt * until), since, (c @ b.mT * (between * dt.mT)) @ u

    def advance(state, c, b, u, since, within):
        return torch.addcmul(b.mT @ u, since[..., -1:, :], state), torch.addcmul(within, since, c @ state)

    return run(prepare, advance, xs)


def mlstm(run, q, k, v, log_forget, log_input):
    # The stabiliser is a running maximum. The output does not depend on it, so it needs no gradient.
    with torch.no_grad():
        total = log_forget.cumsum(0)
        m = total + (log_input - total).cummax(0).values.clamp(min=0)
        fall = torch.cat([-m[:1], m[:-1] - m[1:]])

    def prepare(q, k, v, log_decay, gate, floor):
        since, between, until = _scalar_decays(log_decay)
        scores = q @ k.mT * (between * gate.mT)
        return q, k * (gate * until), v, since, scores @ v, scores.sum(-1, keepdim=True), floor

    def advance(state, q, k, v, since, within, mass, floor):
        (c, n), decay = state, since[..., -1:, :]
        scale = 1 / torch.maximum(torch.addcmul(mass, since, q @ n.mT).abs(), floor)
        state = torch.addcmul(k.mT @ v, decay, c), torch.addcmul(k.sum(-2, keepdim=True), decay, n)
        return state, torch.addcmul(within, since, q @ c) * scale

    xs = q, k, v, log_forget + fall, (log_input - m).exp(), (-m).exp()
    return run(prepare, advance, xs, (_zero_state(v), torch.zeros_like(k[0, :, :, None])))


def gated_delta(run, *xs):
    def prepare(q, k, v, log_decay, beta):
        since, between, until = _scalar_decays(log_decay)
        solve = _inverse(k @ k.mT * (between * beta)) * beta.mT
        return q, k, v, since, until, solve, q @ k.mT * between

    def advance(state, q, k, v, since, until, solve, scores):
        written = solve @ torch.addcmul(v, -since, k @ state)
        y = torch.addcmul(scores @ written, since, q @ state)
        return torch.addcmul(k.mT @ (until * written), since[..., -1:, :], state), y

    return run(prepare, advance, xs)


# The next two divide by the decay since the chunk's start. That is the fastest way; strong gates overflow it.


def gla(run, *xs):
    def prepare(q, k, v, log_decay):
        since = log_decay.cumsum(-2).exp()
        q, k = q * since, k / since
        return q, k, v, since[..., -1, :, None], (q @ k.mT).tril() @ v

    def advance(state, q, k, v, decay, within):
        return decay * (state + k.mT @ v), within + q @ state

    return run(prepare, advance, xs)


def rwkv7(run, *xs):
    def prepare(r, k, v, log_decay, a, b):
        total = log_decay.cumsum(-2)
        since = total.exp()
        r, a, k, b = r * since, a * (total - log_decay).exp(), k / since, b / since
        of_values = (a @ k.mT).tril(-1) @ v, (r @ k.mT).tril() @ v
        return r, k, v, a, b, since[..., -1, :, None], _inverse(-(a @ b.mT)), (r @ b.mT).tril(), *of_values

    def advance(state, r, k, v, a, b, decay, solve, scores, removed, within):
        removed = solve @ (removed + a @ state)
        return decay * (state + k.mT @ v + b.mT @ removed), within + scores @ removed + r @ state

    return run(prepare, advance, xs)
