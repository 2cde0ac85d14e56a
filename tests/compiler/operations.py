"""Expressions that must fuse, of `h` and `x` `[B, 6]`, integers `k` `[B]` below 6, and weights `p`."""

from types import SimpleNamespace

import torch
from torch import distributions as D
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

WIDTH = H = 6


def weights(make):
    norm = make.module(nn.BatchNorm1d(H)).eval()
    norm.running_mean += 0.25
    pruned = make.module(nn.Linear(H, H))
    prune.custom_from_mask(pruned, "weight", make.fixed(H, H) > 0)
    pruned.weight = pruned.weight.detach()
    return SimpleNamespace(
        w=make.weight(H, H),
        v=make(H),
        s=make(),
        cube=make.weight(4, H, H),
        memory=make(make.B, 5, H),
        hidden=torch.arange(5, device=make.device) > make.integers(5, make.B, 1),
        order=make.fixed(H).argsort(),
        norm=norm,
        pruned=pruned,
        normed=make.module(parametrizations.weight_norm(nn.Linear(H, H))),
        attention=make.module(nn.MultiheadAttention(H, 2, batch_first=True)),
        encoder=make.module(nn.TransformerEncoderLayer(H, 2, 8, 0.0, batch_first=True)),
    )


def rows(h):
    return torch.arange(len(h), device=h.device)


def outer(h, x):
    return h[:, :, None] * x[:, None]


def assigned(base, index, value):
    base = base.clone()
    base[index] = value
    return base


def slope(function, at):
    return torch.autograd.grad(function(at).sum(), at, create_graph=True)[0]


def normal(mean, spread):
    return D.Normal(mean, F.softplus(spread) + 0.5)


def categorical(logits):
    return D.Categorical(logits=logits)


OPERATIONS = {
    "indexing": {
        "own row": lambda h, x, k, p: h[rows(h), k],
        "own row of a memory": lambda h, x, k, p: p.memory[rows(h), k % 5] + outer(h, x)[rows(h), k],
        "own row by range": lambda h, x, k, p: h[range(len(h)), k - H],
        "own rows, several": lambda h, x, k, p: h[rows(h)[:, None], torch.stack([k, k // 2], 1)],
        "two indices of a table": lambda h, x, k, p: p.w[k, k // 2] + p.cube[k % 4, k].sum(1),
        "assign to own row": lambda h, x, k, p: assigned(outer(h, x), (rows(h), k), x),
        "assign a number": lambda h, x, k, p: assigned(h, (rows(h), k), 1.5),
        "assign columns": lambda h, x, k, p: assigned(h, (slice(None), p.order[:2]), x[:, :2]),
        "assign under a mask": lambda h, x, k, p: assigned(h, x > 0, 0.25),
        "list of columns": lambda h, x, k, p: h[:, [0, 3, 3]],
        "pairs of columns": lambda h, x, k, p: outer(h, x)[:, p.order, p.order.flip(0)],
        "a weight for each row": lambda h, x, k, p: torch.bmm(p.cube[k % 4], h[..., None]),
        "take_along_dim": lambda h, x, k, p: h.take_along_dim(k[:, None], 1),
        "scatter": lambda h, x, k, p: torch.zeros_like(h).scatter_(1, k[:, None], x[:, :1]),
        "index_fill": lambda h, x, k, p: h.index_fill(1, p.order[:2], 3.0),
        "index_copy": lambda h, x, k, p: h.index_copy(1, p.order[:2], x[:, :2]),
        "bucketize": lambda h, x, k, p: torch.bucketize(h, p.v.detach().sort().values),
    },
    "matrices": {
        "tril": lambda h, x, k, p: outer(h, x).tril(-1) + outer(x, x).triu(),
        "diag_embed": lambda h, x, k, p: torch.diag_embed(h) @ p.w,
        "diagonal": lambda h, x, k, p: outer(h, x).diagonal(dim1=1, dim2=2),
        "bilinear": lambda h, x, k, p: F.bilinear(h, x, p.cube, p.v[:4]),
        "three-way einsum": lambda h, x, k, p: torch.einsum("bi,oij,bj->bo", h, p.cube, x),
        "weight from the left": lambda h, x, k, p: p.w @ outer(h, x),
        "tensordot": lambda h, x, k, p: torch.tensordot(outer(h, x), p.cube, ([1, 2], [1, 2])),
        "broadcast matmul": lambda h, x, k, p: (h @ p.cube).transpose(0, 1),
        "vecdot": lambda h, x, k, p: torch.linalg.vecdot(h, x),
        "cross": lambda h, x, k, p: torch.linalg.cross(h[:, :3], x[:, :3]),
        "cdist": lambda h, x, k, p: torch.cdist(h, p.w),
        "cosine": lambda h, x, k, p: F.cosine_similarity(p.memory, h[:, None], dim=-1),
        "matrix norm": lambda h, x, k, p: torch.linalg.matrix_norm(outer(h, x)),
        "scalar parameter": lambda h, x, k, p: torch.lerp(h, x, p.s.sigmoid()) * p.s + p.v[2] * x,
    },
    "along features": {
        "cumprod": lambda h, x, k, p: h.cumprod(1) + x.relu().cumprod(1),
        "prod": lambda h, x, k, p: h.prod(1) + x.relu().prod(1),
        "cummax": lambda h, x, k, p: h.cummax(1).values,
        "logcumsumexp": lambda h, x, k, p: h.logcumsumexp(1),
        "sort": lambda h, x, k, p: h.sort(1, descending=True),
        "topk": lambda h, x, k, p: h.topk(2),
        "the top of many": lambda h, x, k, p: (
            h.repeat(1, 50) + torch.arange(50 * H, device=h.device).sin()
        ).topk(1),
        "median": lambda h, x, k, p: h.median(1).values + x.kthvalue(2, 1).values,
        "var_mean": lambda h, x, k, p: (*torch.var_mean(h, 1), *torch.std_mean(x, 1, correction=0)),
        "aminmax": lambda h, x, k, p: h.detach().aminmax(dim=1),
        "norms": lambda h, x, k, p: h.norm(torch.inf, 1) + h.norm(3, 1),
        "count": lambda h, x, k, p: h.relu().count_nonzero(1),
        "diff": lambda h, x, k, p: h.diff(dim=1),
        "repeat_interleave": lambda h, x, k, p: h.repeat_interleave(2, 1),
        "unfold": lambda h, x, k, p: h.unfold(1, 3, 1) @ p.v[:3],
        "unbind": lambda h, x, k, p: torch.stack(h.view(-1, 2, 3).unbind(1)[::-1], -1),
        "circular pad": lambda h, x, k, p: F.pad(h[:, None], (1, 1), "circular"),
        "replicate pad": lambda h, x, k, p: F.pad(h[:, None], (1, 2), "replicate"),
        "reflect pad": lambda h, x, k, p: F.pad(h[:, None], (2, 1), "reflect"),
    },
    "constants": {
        "scaled ones": lambda h, x, k, p: h * (torch.ones_like(h) * 0.3) + torch.ones_like(h).mul_(0.7),
        "joined fill": lambda h, x, k, p: torch.cat([h, h.new_full((len(h), 2), 0.3)], 1),
        "padded": lambda h, x, k, p: F.pad(h, (1, 2), value=0.3),
        "layer on zeros": lambda h, x, k, p: h * F.linear(h.new_ones(len(h), H), p.w, p.v).tanh(),
        "written fill": lambda h, x, k, p: assigned(torch.full_like(h, 0.3), (slice(None), 1), x[:, 0]),
        "accumulated": lambda h, x, k, p: h.new_zeros(h.shape).add_(p.v).add_(x),
        "identity": lambda h, x, k, p: (torch.eye(H).to(h).repeat(len(h), 1, 1) - outer(h, x)) @ p.w,
        "prior": lambda h, x, k, p: D.kl_divergence(normal(h, x), D.Normal(torch.zeros_like(h), 1.5)),
        "unused parameter": lambda h, x, k, p: p.v.expand_as(h) + 0,
    },
    "layers": {
        "batch norm in evaluation": lambda h, x, k, p: p.norm(h),
        "instance norm": lambda h, x, k, p: F.instance_norm(outer(h, x), eps=0.1),
        "group norm": lambda h, x, k, p: F.group_norm(h, 2, p.v, p.v, 0.1),
        "rms norm": lambda h, x, k, p: F.rms_norm(h, (H,), p.v, 0.1),
        "prelu": lambda h, x, k, p: F.prelu(h, p.v) + F.prelu(x, p.v[:1]),
        "glu": lambda h, x, k, p: F.glu(h),
        "pruned": lambda h, x, k, p: p.pruned(h),
        "weight norm": lambda h, x, k, p: p.normed(h),
        "attention": lambda h, x, k, p: p.attention(h[:, None], p.memory, p.memory, p.hidden),
        "attention without weights": lambda h, x, k, p: p.attention(
            h[:, None], p.memory, p.memory, p.hidden, need_weights=False
        ),
        "transformer block": lambda h, x, k, p: p.encoder(torch.stack([h, x], 1)),
    },
    "calculus": {
        "inner gradient": lambda h, x, k, p: slope(
            lambda z: (z * x).sin() @ p.w, h.detach().requires_grad_()
        ),
        "views without grad": lambda h, x, k, p: torch.no_grad()(lambda: (h @ p.w.T, h[:, :2]))(),
        "vmap of grad": lambda h, x, k, p: torch.vmap(torch.func.grad(lambda z: (z @ p.w).sin().sum()))(h),
        "checkpoint": lambda h, x, k, p: checkpoint(lambda z: (z @ p.w).tanh(), h, use_reentrant=False),
    },
    "losses": {
        "cross entropy": lambda h, x, k, p: F.cross_entropy(h, k, reduction="none", ignore_index=2),
        "binary": lambda h, x, k, p: F.binary_cross_entropy_with_logits(h, x.sigmoid(), reduction="none"),
        "binary on chances": lambda h, x, k, p: F.binary_cross_entropy(
            h.sigmoid(), x.detach().sigmoid(), reduction="none"
        ),
        "mse": lambda h, x, k, p: F.mse_loss(h, x, reduction="none"),
        "huber": lambda h, x, k, p: F.huber_loss(h, x, "none") + F.smooth_l1_loss(h, x, reduction="none"),
        "normal": lambda h, x, k, p: normal(h, x).log_prob(x) + D.kl_divergence(normal(h, x), normal(x, h)),
        "categorical": lambda h, x, k, p: categorical(h).log_prob(k) + categorical(x).entropy(),
        "gamma": lambda h, x, k, p: D.Gamma(h.exp(), x.exp()).log_prob(x.sigmoid()),
        "nan as a number": lambda h, x, k, p: h.masked_fill(x > 0, torch.nan).nan_to_num(0.25),
        "shifts": lambda h, x, k, p: (k << 2) + (k >> 1),
    },
}


def step_of(expressions):
    """One step that emits every expression, so that one kernel tests them all."""

    def case(make):
        p = weights(make)

        def step(h, inputs):
            x, k = inputs
            ys = [expression(h, x, k, p) for expression in expressions]
            return torch.tanh(h + x), [tuple(y) if isinstance(y, tuple) else y for y in ys]

        return step, make.state(), (make.xs(), make.integers(H, make.T, make.B))

    return case
