"""A stream is the layer in evaluation mode, whatever changes meanwhile."""

import pytest
import torch
from torch import nn

import recurra


class Cell(nn.Module):
    gain = 1.0

    def __init__(self, inputs, hidden):
        super().__init__()
        self.mix = nn.Sequential(nn.Dropout(0.5), nn.Linear(inputs + hidden, hidden), nn.BatchNorm1d(hidden))
        self.scale = nn.Parameter(torch.ones(hidden))

    def forward(self, x, h):
        return torch.tanh(self.gain * self.mix(torch.cat([x, h], 1))) * self.scale.exp() + self.training


CHANGES = {
    "one weight through data": lambda layer, _: layer.cells[0].mix[1].weight.data[7, 3:4].add_(1),
    "one weight through NumPy": lambda layer, _: layer.cells[0].scale.detach().numpy().put(5, 0),
    "statistics": lambda layer, _: layer.cells[0].mix[2].running_mean.data.add_(1),
    "class attribute": lambda _, patch: patch.setattr(Cell, "gain", 3.0),
    "zoneout": lambda layer, _: setattr(layer, "zoneout", 0.3),
    "new part": lambda layer, _: layer.cells[0].mix.append(nn.Sigmoid()),
    "hook": lambda layer, _: layer.cells[0].register_forward_hook(lambda _, __, h: -h),
    "mode": lambda layer, _: layer.train(not layer.training),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_stream_follows_its_layer(change, training, monkeypatch):
    layer = recurra.nn.Recurrent(Cell, 16, 64, backend="compiled").double().train(training)
    x = torch.randn(2, 16, dtype=torch.float64)
    stream = layer.stream()
    for _ in range(3):
        stream(x)
    assert {module.training for module in layer.modules()} == {training}
    change(layer, monkeypatch)
    state, found = stream.state, torch.stack([stream(x) for _ in range(3)])
    layer.backend = "eager"
    torch.testing.assert_close(found, layer.eval()(x.expand(3, 2, 16), state)[0])


@pytest.mark.parametrize(
    "hide", [lambda part: part.forward, lambda part: lambda h: part(h), lambda part: [part].__getitem__]
)
def test_dropout_is_off_however_the_cell_reaches_it(hide):
    class Hiding(nn.GRUCell):
        def __init__(self, *sizes):
            super().__init__(*sizes)
            self.dropout = nn.Dropout(0.5)
            self.hidden = hide(self.dropout)

        def forward(self, x, h):
            drop = self.hidden(0) if self.hidden.__name__ == "__getitem__" else self.hidden
            return drop(super().forward(x, h))

    layer, xs = recurra.nn.Recurrent(Hiding, 2, 8), torch.ones(4, 1, 2)
    found = torch.stack(list(map(layer.stream(), xs)))
    assert layer.cells[0].dropout.training
    torch.testing.assert_close(found, layer.eval()(xs)[0])


def test_building_a_layer_leaves_nothing_on_its_cell():
    class Keeping(nn.GRUCell):
        potential = None

        def forward(self, x, h):
            self.potential = super().forward(x, h)
            return self.potential

    assert recurra.nn.Recurrent(Keeping, 2, 3).cells[0].potential is None


@pytest.mark.filterwarnings("ignore:.*cannot fuse")
def test_a_cell_that_counts_does_so_at_every_step(monkeypatch):
    class Counting(nn.GRUCell):
        def forward(self, x, h):
            self.calls = getattr(self, "calls", 0) + 1
            return super().forward(x, h)

    monkeypatch.delenv("RECURRA_BACKEND", raising=False)
    layer = recurra.nn.Recurrent(Counting, 2, 3)
    stream = layer.stream()
    for _ in range(20):
        stream(torch.ones(1, 2))
    assert layer.cells[0].calls == 20
