import numpy as np
import pytest
import torch

from recurra.data.batches import ShuffledBatches, Truncated
from recurra.data.datasets import DatasetBatches, Examples


class Noise:
    def __init__(self, draw=np.random.rand):
        self.draw = draw

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index, self.draw()


def test_noise_is_new_for_each_example_epoch_and_process_and_leaves_the_generators_alone():
    batches, before = (
        DatasetBatches(Examples(Noise(), "training"), 4, seed=0),
        np.random.get_state()[1].copy(),
    )
    drawn = [
        value
        for epoch in range(2)
        for rank in range(2)
        for _, values in batches.epoch(epoch, 0, slice(rank, None, 2))
        for value in values.tolist()
    ]
    assert len(set(drawn)) == 20
    assert (np.random.get_state()[1] == before).all()


def test_processes_share_each_batch_between_them():
    batches = ShuffledBatches([torch.arange(23)], 8, seed=0)
    parts = [list(batches.epoch(1, 0, slice(rank, None, 3))) for rank in range(3)]
    for number, (whole,) in enumerate(batches.epoch(1)):
        assert len(whole) == batches.size(number)
        assert sorted(torch.cat([part[number][0] for part in parts])) == sorted(whole)


def test_truncated_batches_can_be_entered_at_any_chunk():
    chunks = Truncated(ShuffledBatches([torch.arange(20).view(4, 5)], 2, seed=0), length=5, steps=2)
    whole = [(tensor.tolist(), first) for (tensor,), first in chunks.epoch(0)]
    assert [(len(rows[0]), first) for rows, first in whole] == [(2, True), (2, False), (1, False)] * 2
    for start in range(len(chunks)):
        assert [(tensor.tolist(), first) for (tensor,), first in chunks.epoch(0, start)] == whole[start:]


@pytest.mark.parametrize("example", [np.float32, str, torch.tensor, lambda x: {"a": [np.array([x])]}])
def test_a_fingerprint_notices_one_changed_example(example):
    same, again, changed = (
        Examples([example(value) for value in (1, 2, last)], "training").fingerprint() for last in (3, 3, 4)
    )
    assert same == again != changed


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_of_its_own_is_reported(workers, caplog):
    first, second = (Examples(Noise(np.random.default_rng().random), "training", None, workers) for _ in "ab")
    assert first.fingerprint() == second.fingerprint()
    assert "a generator of its own" in caplog.text
