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
    layer, x = recurra.nn.Recurrent(Cell, 16, 64, backend="compiled").train(training), torch.randn(2, 16)
    stream = layer.stream()
    for _ in range(3):
        stream(x)
    assert {module.training for module in layer.modules()} == {training}
    change(layer, monkeypatch)
    state, found = stream.state, torch.stack([stream(x) for _ in range(3)])
    layer.backend = "eager"
    torch.testing.assert_close(found, layer.eval()(x.expand(3, 2, 16), state)[0])


@pytest.mark.filterwarnings("ignore:.*cannot fuse")
def test_a_cell_that_counts_does_so_at_every_step(monkeypatch):
    class Counting(nn.GRUCell):
        def forward(self, x, h):
            self.calls = getattr(self, "calls", 0) + 1
            return super().forward(x, h)

    monkeypatch.delenv("RECURRA_BACKEND", raising=False)
    layer = recurra.nn.Recurrent(Counting, 2, 3)
    stream, before = layer.stream(), layer.cells[0].calls
    for _ in range(20):
        stream(torch.ones(1, 2))
    assert layer.cells[0].calls == before + 20
