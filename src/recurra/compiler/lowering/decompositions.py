"""Operators written in simpler ones, where torch has no decomposition or one that we cannot fuse."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from recurra.compiler.errors import CompileError

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


def _decomposes(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: DECOMPOSITIONS.setdefault(name, function)


def _affine(product: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def affine(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
        result = product(left, right) * alpha
        return result.add(bias, alpha=beta) if beta else result

    return affine


@_decomposes("mv")
def _mv(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.mm(matrix, vector[:, None])[:, 0]


DECOMPOSITIONS.update(addmm=_affine(torch.mm), baddbmm=_affine(torch.bmm), addmv=_affine(_mv))
DECOMPOSITIONS["dot"] = lambda left, right: (left * right).sum()


@_decomposes("native_layer_norm")
def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    axes = list(range(-len(shape), 0))
    mean = x.mean(axes, keepdim=True)
    centred = x - mean
    scale = ((centred * centred).mean(axes, keepdim=True) + eps).rsqrt()
    y = centred * scale
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, scale


@_decomposes("native_layer_norm_backward")
def _layer_norm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, scale: Tensor, weight: Any, *_: Any
) -> tuple[Tensor, ...]:
    axes = list(range(-len(shape), 0))
    normal = (x - mean) * scale
    inner = grad if weight is None else grad * weight
    dx = (inner - inner.mean(axes, keepdim=True) - normal * (inner * normal).mean(axes, keepdim=True)) * scale
    return dx, (grad * normal).sum_to_size(shape), grad.sum_to_size(shape)


@_decomposes("var")
def _variance(
    x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    centred = x - x.mean(dim, keepdim=True)
    total = (centred * centred).sum(dim, keepdim=keepdim)
    return total / max(x.numel() // total.numel() - (1 if correction is None else correction), 0)


DECOMPOSITIONS["std"] = lambda *args, **kwargs: _variance(*args, **kwargs).sqrt()


def _extreme(reduce: Callable[..., Tensor], *, with_values: bool) -> Callable[..., Any]:
    def extreme(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return reduce(x) if with_values else extreme(x.flatten(), 0)
        best, count = reduce(x, dim, keepdim=True), x.shape[dim]
        places = torch.arange(count, device=x.device).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
        first = torch.where((x == best) | x.isnan(), places, count).amin(dim, keepdim=keepdim)
        return (best if keepdim else best.squeeze(dim), first) if with_values else first

    return extreme


for _name, _reduce in (("max", torch.amax), ("min", torch.amin)):
    DECOMPOSITIONS[_name] = _extreme(_reduce, with_values=True)
    DECOMPOSITIONS[f"arg{_name}"] = _extreme(_reduce, with_values=False)


@_decomposes("cumsum")
def _cumsum(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x, count = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64)), x.shape[dim]
    for shift in (2**level for level in range(math.ceil(math.log2(count)))):
        rest = count - shift
        x = torch.cat([x.narrow(dim, 0, shift), x.narrow(dim, shift, rest) + x.narrow(dim, 0, rest)], dim)
    return x


@_decomposes("roll")
def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, [0]).view_as(x)
    for shift, dim in zip(shifts, dims, strict=True):
        x = torch.cat(x.tensor_split([-shift % x.shape[dim]], dim)[::-1], dim)
    return x


@_decomposes("stack")
def _stack(pieces: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([piece.unsqueeze(dim) for piece in pieces], dim)


@_decomposes("repeat")
def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    x = x.view(*[1] * (len(counts) - x.ndim), *x.shape)
    for dim, count in enumerate(counts):
        x = torch.cat([x] * count, dim) if count != 1 else x
    return x


@_decomposes("constant_pad_nd")
def _pad(x: Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    for back, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        dim = x.ndim - 1 - back
        kept = x.narrow(dim, max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
        pads = [x.new_full((*x.shape[:dim], max(n, 0), *x.shape[dim + 1 :]), value) for n in (before, after)]
        x = torch.cat([pads[0], kept, pads[1]], dim) if before or after else x
    return x


@_decomposes("multinomial")
def _multinomial(weights: Tensor, count: int, replacement: bool = False, **_: Any) -> Tensor:
    if count > 1 and not replacement:
        raise CompileError("multinomial without replacement")
    return torch.stack(
        [(weights / torch.empty_like(weights).exponential_()).argmax(-1) for _ in range(count)], -1
    )


@_decomposes("scatter")
def _scatter(base: Tensor, dim: int, index: Tensor, source: Tensor | float, **options: Any) -> Tensor:
    """Where torch picks any one of several values for a place, this takes their mean."""
    if options:
        raise CompileError("scatter with a reduction", "Use scatter_add.")
    zeros = index.new_zeros(base.shape, dtype=base.dtype if base.dtype != torch.bool else torch.int64)
    hits = zeros.scatter_add(dim, index, torch.ones_like(index, dtype=zeros.dtype))
    if isinstance(source, Tensor):
        source = zeros.scatter_add(dim, index, source.to(zeros.dtype))
        source = source / hits if source.is_floating_point() else source // hits.clamp(min=1)
    return torch.where(hits > 0, source, base).to(base.dtype)


def _along(index: Tensor, like: Tensor, dim: int) -> Tensor:
    dim %= like.ndim
    return (
        index.long()
        .view(-1, *[1] * (like.ndim - 1 - dim))
        .expand(*like.shape[:dim], -1, *like.shape[dim + 1 :])
    )


@_decomposes("index_select")
def _index_select(table: Tensor, dim: int, index: Tensor) -> Tensor:
    if dim % table.ndim:
        return table.gather(dim, _along(index, table, dim))
    return functional.embedding(index, table.reshape(len(table), -1)).view(-1, *table.shape[1:])


@_decomposes("index_add")
def _index_add(base: Tensor, dim: int, index: Tensor, values: Tensor, alpha: float = 1) -> Tensor:
    if dim % base.ndim:
        return base.scatter_add(dim, _along(index, values, dim), values * alpha)
    entries = (values * alpha).reshape(len(index), -1)
    return torch.ops.aten.embedding_dense_backward(entries, index, len(base), -1, False).view_as(base) + base


def _one_index(table: Tensor, indices: Sequence[Tensor | None]) -> tuple[int, Tensor]:
    used = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(used) > 1 or used[0][1].dtype in (torch.bool, torch.uint8):
        raise CompileError("indexing with a mask or with several tensors", "Use torch.where or torch.gather.")
    dim, index = used[0]
    return dim, torch.where(index < 0, index + table.shape[dim], index)


@_decomposes("index")
def _index(table: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    dim, index = _one_index(table, indices)
    taken = _index_select(table, dim, index.flatten())
    return taken.reshape(*table.shape[:dim], *index.shape, *table.shape[dim + 1 :])


@_decomposes("index_put")
@_decomposes("_index_put_impl")
def _index_put(
    base: Tensor, indices: Sequence[Tensor | None], values: Tensor, add: bool = False, *_: Any
) -> Tensor:
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype == torch.bool and values.ndim == 0:
        return torch.where(
            mask.view(*mask.shape, *[1] * (base.ndim - mask.ndim)), base + values if add else values, base
        )
    if not add:
        raise CompileError("assignment through a tensor index", "Use torch.where or torch.scatter.")
    dim, index = _one_index(base, indices)
    return _index_add(
        base, dim, index.flatten(), values.reshape(*base.shape[:dim], -1, *base.shape[dim + 1 :])
    )
