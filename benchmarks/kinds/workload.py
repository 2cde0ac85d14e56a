"""A model with its tensors, and how recurra, the plain loop and JAX each train it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace

import torch
from torch.nn import functional as F

import recurra

PEERS = "loop", "jax", "specialised"
# The functions that torch and jax.numpy spell alike, and those that torch.nn.functional and jax.nn do.
NUMPY = "concatenate cos einsum exp eye linalg log maximum minimum ones roll sin sqrt stack tanh where zeros"
NEURAL = "relu sigmoid softmax softplus"


@dataclass
class Workload:
    """`model(ops, w, *batch)` returns one tensor. Every tensor that requires a gradient gets one.

    `ops.scan(step, init, xs, ahead, behind)` is a scan whose step is `behind(step(state, ahead(x)))`.
    recurra gets that whole step; the peers compute `ahead` and `behind` outside their loop.
    """

    sizes: str
    model: Callable
    weights: dict
    batches: list[tuple]
    specialised: dict[str, Callable] = field(default_factory=dict)  # models; the fastest is reported
    peers: tuple[str, ...] = PEERS
    jax_model: Callable | None = None  # where JAX cannot run `model`
    jax_batches: list[tuple] | None = None
    jax_unrolls: bool = False
    first_call: bool = False  # time the first call, with its compilation
    memory: bool = False  # report peak memory

    def in_torch(self, model, scan):
        """The function to time. It returns each batch's output and gradients."""
        ops, w = torch_ops(scan), SimpleNamespace(**self.weights)

        def run():
            results = []
            for batch in self.batches:
                ys = model(ops, w, *batch)
                trained = [tensor for tensor in (*self.weights.values(), *batch) if tensor.requires_grad]
                results += [ys.detach(), *torch.autograd.grad(ys, trained, self.incoming(ys.shape))]
            return results

        return run

    def in_jax(self):
        import jax
        from jax.experimental.sparse import BCOO

        ops, model, names = jax_ops(self.jax_unrolls), self.jax_model or self.model, list(self.weights)
        batches = [[*self.weights.values(), *batch] for batch in self.jax_batches or self.batches]
        trained = [place for place, tensor in enumerate(batches[0]) if tensor.requires_grad]

        def forward(arrays):
            return model(
                ops, SimpleNamespace(**dict(zip(names, arrays, strict=False))), *arrays[len(names) :]
            )

        @jax.jit
        def train(arrays, incoming):
            def of_trained(values):
                return forward(
                    list((dict(enumerate(arrays)) | dict(zip(trained, values, strict=True))).values())
                )

            ys, backward = jax.vjp(of_trained, [arrays[place] for place in trained])
            return [ys, *backward(incoming)[0]]

        def array(tensor):
            dense = jax.numpy.asarray(tensor.to_dense().numpy(force=True))
            return dense if tensor.layout == torch.strided else BCOO.fromdense(dense)

        batches = jax.tree.map(array, batches)
        incoming = array(self.incoming(jax.eval_shape(forward, batches[0]).shape))
        return lambda: jax.block_until_ready([each for batch in batches for each in train(batch, incoming)])

    def incoming(self, shape):
        """The gradient that reaches the output."""
        if shape not in self._incoming:
            self._incoming[shape] = torch.randn(shape, generator=torch.Generator().manual_seed(1))
        return self._incoming[shape]

    @cached_property
    def _incoming(self):
        return {}


def weights(**shapes):
    """Trained tensors in torch's own range. A matrix is `[inputs, outputs]`, a kernel `[outputs, ...]`."""
    drawn = {name: 2 * torch.rand(shape) - 1 for name, shape in shapes.items()}
    fan_in = {name: weight[0].numel() if weight.ndim > 2 else len(weight) for name, weight in drawn.items()}
    return {name: (weight * fan_in[name] ** -0.5).requires_grad_() for name, weight in drawn.items()}


def unchanged(x):
    return x


def fused(step, init, xs, ahead=unchanged, behind=unchanged, backend="auto"):
    def whole(state, x):
        state, y = step(state, ahead(x))
        return state, behind(y)

    return recurra.scan(step if ahead is behind is unchanged else whole, init, xs, backend=backend)[1]


def looped(step, state, xs, ahead=unchanged, behind=unchanged):
    xs, ys = ahead(xs), []
    for x in zip(*(x.unbind() for x in xs), strict=True) if isinstance(xs, tuple) else xs.unbind():
        state, y = step(state, x)
        ys.append(y)
    return behind(torch.stack(ys))


def torch_ops(scan):
    return SimpleNamespace(
        **{name: getattr(torch, name) for name in NUMPY.split()},
        **{name: getattr(F, name) for name in NEURAL.split()},
        scan=scan,
        complex=torch.complex,
        log_sigmoid=F.logsigmoid,
        chunk=torch.chunk,
        conv1d=F.conv1d,
        conv2d=F.conv2d,
        cholesky_solve=torch.cholesky_solve,
        log_normal=lambda x, mean, cov: torch.distributions.MultivariateNormal(mean, cov).log_prob(x),
        batch_norm=lambda module, x: module(x),
    )


def jax_ops(unroll):
    import jax
    import jax.numpy as jnp

    def scan(step, init, xs, ahead=unchanged, behind=unchanged):
        return behind(jax.lax.scan(step, init, ahead(xs), unroll=unroll)[1])

    def conv(x, kernel, padding=0, groups=1):
        """With the channels last, which is XLA's own layout on a CPU."""
        axes = "HW"[: x.ndim - 2]
        x, kernel = jnp.moveaxis(x, 1, -1), jnp.moveaxis(kernel, (0, 1), (-1, -2))
        window = [1] * len(axes), [(padding, padding)] * len(axes)
        layouts = f"N{axes}C", f"{axes}IO", f"N{axes}C"
        y = jax.lax.conv_general_dilated(x, kernel, *window, None, None, layouts, groups)
        return jnp.moveaxis(y, -1, 1)

    return SimpleNamespace(
        **{name: getattr(jnp, name) for name in NUMPY.split()},
        **{name: getattr(jax.nn, name) for name in NEURAL.split()},
        scan=scan,
        complex=jax.lax.complex,
        log_sigmoid=jax.nn.log_sigmoid,
        chunk=jnp.split,
        conv1d=conv,
        conv2d=conv,
        cholesky_solve=lambda b, lower: jax.scipy.linalg.cho_solve((lower, True), b),
        log_normal=jax.scipy.stats.multivariate_normal.logpdf,
        batch_norm=lambda module, x: jax.nn.standardize(x, 0, epsilon=module.eps),  # keeps no statistics
    )
