import numpy as np
import pytest
import torch

from recurra.nn.pooling import Pool

CASES = [  # Shape of one example, window, stride, padding.
    ((4, 1, 7, 6), (2, 1, 3, 3), (2, 1, 2, 2), (0, 0, 0, 0)),
    ((5, 4, 5, 6), (3, 2, 3, 2), (1, 2, 2, 1), (1, 1, 1, 1)),
    ((3, 3, 4, 5), (3, 3, 3, 4), (2, 1, 2, 3), (2, 2, 2, 3)),
    ((2, 2, 2, 2), (3, 3, 3, 3), (1, 1, 1, 1), (1, 1, 1, 1)),
    ((3, 7, 8), (1, 3, 3), (1, 2, 2), (0, 1, 1)),
    ((3, 5, 4), (1, 3, 2), (1, 1, 3), (0, 2, 1)),
    ((6, 3, 3), (2, 1, 1), None, None),
    ((5, 4, 4), (1, 2, 2), (2, 3, 3), None),
    ((4, 9), (2, 4), (1, 2), (1, 3)),
]


def directly(op, x, window, stride, padding, errors_for):
    stride, padding = stride or window, padding or [0] * len(window)
    axes = list(zip(x.shape[1:], window, stride, padding, strict=True))
    y = np.zeros((len(x), *((size + 2 * p - f) // s + 1 for size, f, s, p in axes)))
    errors, gradient = errors_for(y.shape), np.zeros_like(x)
    for at in np.ndindex(y.shape):
        spans = [
            slice(max(i * s - p, 0), i * s - p + f) for i, (_, f, s, p) in zip(at[1:], axes, strict=True)
        ]
        values, slopes = x[at[0], *spans], gradient[at[0], *spans]
        if op == "max":
            y[at] = values.max()
            slopes[np.unravel_index(values.argmax(), values.shape)] += errors[at]
        elif op == "avg":
            y[at] = values.mean()
            slopes += errors[at] / values.size
        elif values.any():
            y[at] = np.sqrt((values**2).sum())
            slopes += errors[at] * values / y[at]
    return y, errors, gradient


@pytest.mark.parametrize("op", ["max", "avg", "l2"])
@pytest.mark.parametrize(("shape", "window", "stride", "padding"), CASES)
def test_forward_and_backward_match_numpy(op, shape, window, stride, padding):
    random = np.random.default_rng(0)
    x = random.integers(-2, 3, (4, *shape)).astype(float)  # Full of ties.
    x[1], x[2], x[3] = 0, -1 - random.random(shape), random.normal(size=shape)
    y, errors, gradient = directly(op, x, window, stride, padding, lambda shape: random.normal(size=shape))

    pool = Pool(op, window, stride, padding)
    assert pool.output_shape(shape) == y.shape[1:]
    for layout in [torch.contiguous_format, *[torch.channels_last] * (x.ndim == 4)]:
        given = torch.tensor(x).contiguous(memory_format=layout).requires_grad_()
        found = pool(given)
        found.backward(torch.tensor(errors))
        np.testing.assert_allclose(found.detach(), y, atol=1e-12)
        np.testing.assert_allclose(given.grad, gradient, atol=1e-12)


def test_a_norm_in_half_precision_does_not_overflow():
    assert Pool("l2", (2, 2))(torch.full((1, 2, 2), 300.0).half()).item() == 600


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("min", (1, 2, 2)), "no pooling 'min'"),
        (("max", (1, 2, 2), (2, 2)), "each need a number"),
        (("max", (1, 2, 2), None, (0, 2, 0)), "padding less than the window"),
        (("max", (1, 5, 2)), "does not fit"),
        (("max", (2, 2)), "cannot cover"),
    ],
)
def test_impossible_windows_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Pool(*arguments)(torch.zeros(1, 3, 4, 4))
