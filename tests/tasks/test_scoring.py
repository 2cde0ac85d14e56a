import torch

from recurra.data.ragged import Ragged
from recurra.tasks import scoring
from recurra.training.devices import CPU

SEQUENCES = [torch.arange(2.0 * length).view(-1, 2) + row for row, length in enumerate((3, 30, 1, 3, 0, 5))]


def test_outputs_come_back_in_order_and_a_long_sequence_pads_no_other(monkeypatch):
    monkeypatch.setattr(scoring, "FRAMES_AT_ONCE", 16)
    shapes = []

    def running_sums(values, lengths):
        shapes.append(tuple(values.shape[:2]))
        return values.cumsum(0)

    steps = scoring.per_step(running_sums, CPU, Ragged.of(SEQUENCES))
    assert [each.tolist() for each in steps] == [each.cumsum(0).tolist() for each in SEQUENCES]
    assert shapes == [(30, 1), (5, 3), (1, 2)]
    sums = scoring.per_sequence(lambda values, _: values.sum(0), CPU, Ragged.of(SEQUENCES))
    assert sums.equal(torch.stack([each.sum(0) for each in SEQUENCES]))
