import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from recurra.nn import LAES, ElmanCell, GRUCell, LinearAutoencoder, LMNCell
from recurra.nn.laes import corpus, initialise_lmn, initialise_rnn, least_squares

LENGTHS = [7, 3, 0, 9, 1, 9, 5, 2]
solvers = pytest.mark.parametrize("solver", ["gram", "randomised"])


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(corpus, "BLOCK_VALUES", 400)


def walks(lengths=LENGTHS, features=3):
    return [torch.randn(length, features, dtype=torch.float64).cumsum(0) + 2 for length in lengths]


def data_matrix(sequences, centre=True):
    mean = torch.cat(sequences).mean(0) * centre
    rows = [(each[: t + 1] - mean).flip(0).flatten() for each in sequences for t in range(len(each))]
    return pad_sequence(rows, batch_first=True), mean


def dense(sequences, size, centre):
    matrix, mean = data_matrix(sequences, centre)
    lags = torch.linalg.svd(matrix).Vh[:size].T.split(len(mean))
    laes = LAES(len(mean), size).double()
    keep = sum(lags[lag + 1].T @ lags[lag] for lag in range(len(lags) - 1))
    laes.load_state_dict({"A": lags[0].T, "B": keep, "mean": mean})
    return laes


def assert_same_but_for_signs(laes, other, tolerance):
    signs = (laes.A * other.A).sum(1, keepdim=True).sign()
    for own, expected in (
        (laes.A * signs, other.A),
        (laes.B * signs * signs.T, other.B),
        (laes.mean, other.mean),
    ):
        assert_close(own.double(), expected, atol=tolerance, rtol=0)


def looped(coder, sequence):
    memory, states = coder.mean.new_zeros(coder.memory_size), []
    for x in sequence:
        states.append(memory := coder.A @ (x - coder.mean) + coder.B @ memory)
    return torch.stack(states)


@solvers
@pytest.mark.parametrize("centre", [True, False])
def test_the_fit_is_that_of_a_dense_svd(solver, centre):
    sequences = walks([33, 12, 0, 40, 1, 17, 31])
    laes = LAES.fit(sequences, 5, centre=centre, solver=solver)
    assert_same_but_for_signs(laes, dense(sequences, 5, centre), 1e-10 if solver == "gram" else 1e-5)
    assert torch.linalg.matrix_norm(laes.B, 2) <= 1


def test_wide_float32_data_is_fitted_without_its_gram_matrix():
    sequences = [each.float() for each in walks([60, 41, 17], features=300)]
    with pytest.raises(ValueError, match=r"60 × 300.*randomised"):
        LAES.fit(sequences, 4, solver="gram")
    laes = LAES.fit(sequences, 125)
    assert laes.A.dtype == torch.float32
    assert_close(
        laes.decode(laes.encode(sequences), [60, 41, 17]), pad_sequence(sequences), atol=1e-3, rtol=0
    )
    assert not laes.A[118:].any()


@solvers
@pytest.mark.parametrize("spare", [0, 13])
def test_ragged_sequences_decode_exactly_at_full_rank(solver, spare):
    sequences = walks()
    rank = int(torch.linalg.matrix_rank(data_matrix(sequences)[0]))
    laes = LAES.fit(sequences, rank + spare, solver=solver)
    assert_close(laes.decode(laes.encode(sequences), LENGTHS), pad_sequence(sequences), atol=1e-9, rtol=0)
    assert laes.B[rank - 1].any()
    assert not (laes.A[rank:].any() or laes.B[rank:].any() or laes.B[:, rank:].any())


@solvers
def test_a_fit_ignores_padding_and_changes_neither_its_input_nor_the_generator(solver):
    sequences = walks()
    padded = pad_sequence(sequences, padding_value=torch.nan).requires_grad_()
    before, generator = padded.detach().clone(), torch.get_rng_state()
    laes = LAES.fit(padded, 6, lengths=LENGTHS, solver=solver)
    assert_close(laes.state_dict(), LAES.fit(sequences, 6, solver=solver).state_dict())
    LAES.fit(sequences[:1], 6, solver=solver)
    assert_close(padded, before, equal_nan=True)
    assert_close(pad_sequence(sequences, padding_value=torch.nan), before, equal_nan=True)
    assert torch.equal(generator, torch.get_rng_state())


@solvers
def test_single_steps_constants_and_bytes(solver):
    frames = torch.randint(256, (1, 9, 4), dtype=torch.uint8)
    laes = LAES.fit(frames, 4, solver=solver)
    assert_close(laes.decode(laes.encode(frames), 1), frames.float(), atol=1e-3, rtol=0)
    constant = LAES.fit(torch.full((5, 2, 3), 7.0), 4, solver=solver)
    assert not constant.A.any()
    assert constant.mean.tolist() == [7, 7, 7]


def test_encoding_follows_the_recurrence_to_each_rows_own_end():
    sequences = walks([7, 3, 9, 1])
    laes = LAES.fit(sequences, 6)
    padded, expected = pad_sequence(sequences, padding_value=torch.nan), [looped(laes, x) for x in sequences]
    assert_close(laes.states(padded, [7, 3, 9, 1]), pad_sequence(expected))
    assert_close(laes.encode(padded, [7, 3, 9, 1]), torch.stack([states[-1] for states in expected]))


def test_equal_lengths_take_one_product_with_the_scans_result_and_gradients():
    xs, autoencoder = torch.stack(walks([9] * 5), dim=1), LinearAutoencoder(3, 6).double()
    nn.init.normal_(autoencoder.C)
    assert_close(autoencoder.encode(xs), autoencoder.encode(xs, [9] * 5))
    whole, ragged = autoencoder.loss(xs), autoencoder.loss(xs, [9] * 5)
    assert_close(whole, ragged)
    assert_close(*(torch.autograd.grad(loss, list(autoencoder.parameters())) for loss in (whole, ragged)))


def test_stored_weights_load_into_the_empty_shapes():
    xs = torch.randn(9, 5, 3)
    laes, loaded = LAES.fit(xs, 6), LAES(3, 6)
    loaded.load_state_dict(laes.state_dict())
    assert_close(loaded.state_dict(), {"mean": laes.mean, "A": laes.A, "B": laes.B})


def test_gradients_improve_on_the_closed_form():
    sequences = walks()
    laes, padded = LAES.fit(sequences, 6), pad_sequence(sequences, padding_value=torch.nan)
    autoencoder = LinearAutoencoder.from_laes(laes)
    closed_form = (laes.decode(laes.encode(sequences), LENGTHS) - padded).square().nanmean()
    assert_close(autoencoder.loss(padded, LENGTHS), closed_form)
    optimiser = torch.optim.Adam(autoencoder.parameters(), 0.01)
    for _ in range(100):
        optimiser.zero_grad()
        autoencoder.loss(padded, LENGTHS).backward()
        optimiser.step()
    assert autoencoder.loss(padded, LENGTHS) < 0.7 * closed_form
    assert not torch.allclose(autoencoder.D, autoencoder.B.T)


@pytest.mark.parametrize("kind", [ElmanCell, nn.RNNCell, nn.RNN, LMNCell])
def test_an_initialised_network_follows_the_laes_on_small_inputs(kind):
    sequence = walks([9])[0] * 1e-4
    laes, cell = LAES.fit([sequence], 6), kind(3, 6).double()
    (initialise_lmn if kind is LMNCell else initialise_rnn)(cell, laes)
    state = torch.zeros(1, 6, dtype=torch.float64)
    for x in sequence[:, None]:
        state = cell(x, state)[1] if kind is nn.RNN else cell(x, state)
    assert_close(state[0], looped(laes, sequence)[-1], atol=1e-9, rtol=0)


def test_least_squares_gives_the_smallest_best_weight():
    features, targets = torch.randn(5000, 6), torch.randn(5000, 2)
    features[:, 4], features[:, 5] = 0, features[:, 0]
    expected = (torch.linalg.pinv(features.double()) @ targets.double()).T
    assert_close(least_squares(features, targets), expected.float())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LAES.fit([], 2), "no steps"),
        (lambda: LAES.fit(torch.ones(4, 3), 2), r"shape \[4, 3\]"),
        (lambda: LAES.fit([torch.ones(4, 3), torch.ones(4, 2)], 2), r"Sequence 1 has the shape \[4, 2\]"),
        (lambda: LAES.fit(torch.ones(4, 2, 1), 2, lengths=[4, 5]), "from 0 to 4"),
        (lambda: LAES.fit(torch.ones(4, 2, 1) / 0, 2), "infinite"),
        (lambda: LAES.fit(walks(), 0), "at least 1"),
        (lambda: LAES.fit(walks(), 2, solver="svd"), "auto, gram, randomised"),
        (lambda: LAES(3, 2).encode(torch.ones(4, 2, 1)), r"must be \[T, B, 3\]"),
        (lambda: LAES(3, 2).decode(torch.ones(4, 2), -1), "from 0 up"),
        (lambda: initialise_lmn(LMNCell(3, 4, memory_size=2), LAES(3, 2)), "hidden_size=4"),
        (lambda: initialise_rnn(GRUCell(3, 2), LAES(3, 2)), "no simple RNN"),
        (lambda: initialise_rnn(nn.RNN(3, 2, bias=False), LAES.fit(walks(), 2)), "centre=False"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
