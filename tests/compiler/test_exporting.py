"""Under torch.export a scan is torch's scan operator, right at every length and batch size."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import recurra


class Everything(nn.Module):
    """Nested, integer and unchanged states; aliased outputs; captured weights, activations and sizes."""

    def __init__(self, reverse):
        super().__init__()
        self.embed, self.keep, self.reverse = nn.Embedding(7, 5), nn.Linear(5, 5), reverse
        self.first, self.table = nn.Parameter(torch.randn(5)), torch.randn(5)

    def forward(self, tokens, lengths, resets, context):
        rows, gate = tokens.shape[1], context.sigmoid()

        def step(state, token):
            (h, fixed), clock = state["pair"], state["clock"]
            h = torch.tanh(self.embed(token) + self.keep(h) * gate + self.table).view(rows, 5)
            h = recurra.every(2, clock, lambda: h * torch.tensor(0.5), h)
            return {"pair": (h, fixed), "clock": clock + 1}, (h, h, None, clock)

        init = {"pair": (self.first.expand(rows, 5), context), "clock": torch.zeros_like(lengths)}
        options = {"lengths": lengths, "resets": resets, "reverse": self.reverse, "backend": "eager"}
        return recurra.scan(step, init, tokens, **options)


def ragged(steps, rows):
    lengths = torch.linspace(steps, 0, rows).long()
    tokens = torch.randint(7, (steps, rows)).masked_fill(torch.arange(steps)[:, None] >= lengths, -100)
    return tokens, lengths, torch.rand(steps, rows) < 0.3, torch.randn(rows, 5)


def exported(model, example, *free):
    shapes = tuple(dict.fromkeys(range(count), Dim.DYNAMIC) for count in free)
    program = torch.export.export(model, example, dynamic_shapes=shapes)
    assert "higher_order.scan" in str(program.graph)
    return program.module()


@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_resets_and_nested_states(reverse):
    model = Everything(reverse)
    program = exported(model, ragged(6, 4), 2, 1, 2, 1)
    for size in (3, 2), (17, 5):
        with torch.no_grad():
            assert_close(program(*(inputs := ragged(*size))), model(*inputs))


class Nested(nn.Module):
    """A scan with no state, whose step runs a scan with no output."""

    def forward(self, xs):
        def step(state, x):
            total, _ = recurra.scan(lambda h, value: (h.sin() + value, None), x[:, 0], x.T, backend="eager")
            return state, total

        return recurra.scan(step, None, xs, backend="eager")[1]


def test_a_scan_in_a_scan():
    xs = torch.randn(17, 5, 3)
    assert_close(exported(Nested(), (torch.randn(6, 4, 3),), 2)(xs), Nested()(xs))


def test_a_drop_in_keeps_its_length_free_and_its_gradients():
    ours, theirs, xs = recurra.nn.GRU(3, 5), nn.GRU(3, 5), torch.randn(17, 2, 3)
    theirs.load_state_dict(ours.state_dict())
    program = exported(ours, (torch.randn(6, 4, 3),), 2)
    for layer in (program, theirs):
        layer(xs)[0].square().sum().backward()
    assert_close(program.weight_hh_l0.grad, theirs.weight_hh_l0.grad)
