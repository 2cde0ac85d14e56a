from itertools import product

import pytest
import torch

from recurra.models.backbone import BACKBONES
from recurra.models.beam import beam_search
from recurra.models.decoder import Decoder, DecoderConfig, Targets

ROWS, TOKENS, STEPS = 12, 3, 4
# Each row's log-probabilities after each prefix, which is known by its digits in base TOKENS + 1.
TABLE = torch.randn(ROWS, 4**STEPS, TOKENS, generator=torch.Generator().manual_seed(0)).log_softmax(2)


def search(width, end, penalty):
    def step(state, tokens):
        rows, (prefix,) = state["rows"], state["nested"]
        prefix = 4 * prefix + tokens + 1
        return {"rows": rows, "nested": (prefix,)}, TABLE[rows, prefix]

    state = {"rows": torch.arange(ROWS), "nested": (torch.zeros(ROWS, dtype=torch.long),)}
    return beam_search(step, state, TABLE[:, 0], STEPS, width, end, penalty)


def score(row, tokens):
    total = prefix = 0
    for token in tokens:
        total, prefix = total + TABLE[row, prefix, token].item(), 4 * prefix + token + 1
    return total


def check(found, row, candidates, end, penalty):
    best = max(candidates, key=lambda tokens: score(row, tokens) / len(tokens) ** penalty)
    assert found.lists()[row] == [token for token in best if token != end]
    assert found.log_probabilities[row].item() == pytest.approx(score(row, best), abs=1e-5)
    assert not found.tokens[row, found.lengths[row] :].any()


@pytest.mark.parametrize(("end", "penalty"), [(None, 0), (1, 0), (0, 0.7), (2, 1)])
def test_a_wide_beam_finds_what_enumeration_does(end, penalty):
    every = product(range(TOKENS), repeat=STEPS)
    candidates = {each[: each.index(end) + 1] if end in each else each for each in every}
    found = search(TOKENS**STEPS, end, penalty)
    for row in range(ROWS):
        check(found, row, candidates, end, penalty)


@pytest.mark.parametrize(("width", "end", "penalty"), list(product([1, 2, 4], [None, 1], [0, 1])))
def test_a_narrow_beam_matches_a_plain_search(width, end, penalty):
    found = search(width, end, penalty)
    for row in range(ROWS):
        living, ended = [()], []
        for _ in range(STEPS):
            grown = [(*prefix, token) for prefix in living for token in range(TOKENS)]
            kept = sorted(grown, key=lambda tokens: -score(row, tokens))[:width]
            living = [each for each in kept if each[-1] != end]
            ended += [each for each in kept if each[-1] == end]
        check(found, row, living + ended, end, penalty)


@pytest.mark.parametrize("conditioning", ["step", "state", "every"])
@pytest.mark.parametrize("cell", BACKBONES)
def test_decoding_and_teacher_forcing_agree(cell, conditioning):
    torch.manual_seed(0)
    config = DecoderConfig(cell=cell, hidden_size=16, embedding_size=5, conditioning=conditioning)
    decoder, vectors = Decoder(config, 4, 7, steps=5, banned=[0, 3]).eval(), torch.randn(6, 4)
    for weight in decoder.parameters():  # Some start at zero, and would hide the vector.
        weight.data += 0.05 * torch.randn_like(weight)
    found = decoder.decode(vectors)
    assert not {0, 3} & set(found.tokens.flatten().tolist())
    targets = Targets.of(found.tokens.T, found.lengths)
    logs = decoder(vectors, targets).log_softmax(1).gather(1, targets.real[:, None]).view(5, 6)
    torch.testing.assert_close(logs.sum(0), found.log_probabilities)
    assert len(found.log_probabilities.unique()) == 6


def test_padding_has_no_part_in_the_loss():
    torch.manual_seed(0)
    decoder, vectors = Decoder(DecoderConfig(hidden_size=8), 4, 7, steps=5), torch.randn(3, 4)
    tokens, lengths = torch.randint(7, (5, 3)), torch.tensor([2, 5, 1])
    alone = [
        decoder.loss(vectors[row, None], Targets.of(tokens[:length, row, None], length[None]))
        for row, length in enumerate(lengths)
    ]
    torch.testing.assert_close(decoder.loss(vectors, Targets.of(tokens, lengths)), sum(alone))


def test_a_decoder_that_would_rather_end_still_writes_a_token():
    decoder = Decoder(DecoderConfig(hidden_size=8), 4, 3, steps=5, end=1)
    decoder.start_from_counts(torch.tensor([1, 10**8, 10**4]))
    assert decoder.decode(torch.zeros(2, 4)).lists() == [[2], [2]]
