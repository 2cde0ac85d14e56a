import torch
from torch.nn.utils.rnn import pad_sequence

from recurra.data.batches import ShuffledBatches, in_order
from recurra.data.ragged import Ragged

SEQUENCES = [torch.arange(2.0 * length).view(length, 2) + 10 * length for length in (3, 0, 5, 1, 0)]


def test_padding_and_selection_match_the_plain_lists():
    ragged = Ragged.of(SEQUENCES)
    for rows in (torch.tensor([4, 2, 0, 2]), torch.tensor([True, True, False, True, False])):
        chosen = [SEQUENCES[row] for row in torch.arange(5)[rows]]
        values, lengths = ragged.padded(rows)
        assert values.equal(pad_sequence(chosen))
        assert lengths.tolist() == list(map(len, chosen))
        assert [each.tolist() for each in ragged.select(rows)] == [each.tolist() for each in chosen]
    assert ragged[2].equal(SEQUENCES[2])


def test_batches_keep_each_sequence_with_its_label():
    columns = [Ragged.of(SEQUENCES), torch.arange(5)]
    for batches in (ShuffledBatches(columns, 2, seed=0).epoch(0), in_order(columns, 2)):
        seen = []
        for (values, lengths), rows in batches:
            assert all(values[: lengths[i], i].equal(SEQUENCES[row]) for i, row in enumerate(rows))
            seen += rows.tolist()
        assert sorted(seen) == [0, 1, 2, 3, 4]
