"""Each cell against a property from its paper, computed another way."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from recurra.nn import CELLS, Recurrent

T, B, INPUT, HIDDEN = 12, 3, 5, 6


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scrambled(name, **options):
    layer = Recurrent(name, INPUT, HIDDEN, backend="eager", dtype=torch.float64, **options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5)
    return layer, layer.cells[0], torch.randn(T, B, INPUT, dtype=torch.float64)


def test_layer_norm_gru_follows_its_equations():
    _, cell, xs = scrambled("ln_gru")
    h = torch.randn(B, HIDDEN, dtype=torch.float64)
    from_input, from_state, cut = cell.input(xs[0]), cell.recurrent(h), 2 * HIDDEN
    gates = cell.input_gates_norm(from_input[:, :cut]) + cell.recurrent_gates_norm(from_state[:, :cut])
    r, z = gates.sigmoid().chunk(2, 1)
    candidate = cell.input_candidate_norm(from_input[:, cut:])
    candidate = (candidate + r * cell.recurrent_candidate_norm(from_state[:, cut:])).tanh()
    assert_close(cell(xs[0], h), z * h + (1 - z) * candidate)


def test_indrnn_units_are_independent_and_at_most_double_a_gradient():
    layer = Recurrent("indrnn", INPUT, HIDDEN, backend="eager").set_timescale(T)
    nn.init.constant_(layer.cells[0].recurrent, 100.0)
    xs = torch.zeros(T, 1, INPUT)
    jacobian = torch.autograd.functional.jacobian(
        lambda h: layer(xs, (h[None],))[0][-1, 0], torch.ones(HIDDEN)
    )
    assert_close(jacobian, 2 * torch.eye(HIDDEN))


@pytest.mark.parametrize("feedback", [True, False])
def test_lmu_memory_reconstructs_any_delay_in_its_window(feedback):
    order, theta, steps = 16, 100, 300
    layer = Recurrent("lmu", 1, 2, order=order, channels=2, feedback=feedback, backend="eager")
    layer.set_timescale(theta).requires_grad_(False)

    def signal(t):
        return np.sin(t / 9) + 0.5 * np.cos(t / 23)

    _, ((_, memory),) = layer(torch.tensor(signal(np.arange(steps)), dtype=torch.float32)[:, None, None])
    delays = np.linspace(5, 95, 10)
    for window, sign in zip(memory.view(2, order), layer.cells[0].encode_input.weight, strict=True):
        decoded = np.polynomial.legendre.legval(2 * delays / theta - 1, (window * sign).numpy())
        # A held sample stands for the middle of its step.
        np.testing.assert_allclose(decoded, signal(steps - 0.5 - delays), atol=0.01)


def test_lmu_follows_its_equations():
    _, cell, xs = scrambled("lmu")
    h, m = torch.randn(2, B, HIDDEN, dtype=torch.float64)
    u = cell.encode_input(xs[0]) + cell.encode_hidden(h) + cell.encode_memory(m)
    new_m = m @ (torch.eye(HIDDEN) + cell.drift).T + u * cell.inflow
    new_h = (cell.input(xs[0]) + cell.recurrent(h) + cell.read(new_m)).tanh()
    assert_close(cell(xs[0], (h, m)), (new_h, new_m))


def test_lru_is_a_convolution_with_powers_of_complex_eigenvalues():
    layer, cell, xs = scrambled("lru")
    eigenvalues = torch.exp(-cell.log_decay.exp() + 1j * cell.log_phase.exp())
    drive = cell.log_gain.exp() * torch.complex(*cell.input(xs).chunk(2, -1))
    h = sum(eigenvalues**lag * drive[-1 - lag] for lag in range(T))
    projection = torch.complex(cell.read_real.weight, cell.read_imaginary.weight)
    assert_close(layer(xs)[0][-1], F.gelu((h @ projection.T).real + cell.skip(xs[-1])))


@pytest.mark.parametrize(
    ("options", "timescale", "ring"),
    [
        ({}, None, (0.9, 0.999, math.tau)),
        ({}, 2000, (math.exp(-4 / 2000), math.exp(-0.5 / 2000), math.tau / 4)),
        ({"r_min": 0.5, "r_max": 0.6, "max_phase": 1.0}, 2000, (0.5, 0.6, 1.0)),
        ({"r_max": 0.8}, None, (0.8, 0.8, math.tau)),
    ],
)
def test_lru_eigenvalues_fill_their_ring_and_keep_the_variance(options, timescale, ring):
    cell = CELLS["lru"](1, 500, **options)
    if timescale:
        cell.set_timescale(timescale)
    radius = torch.exp(-cell.log_decay.exp())
    inner, outer, max_phase = ring
    assert [radius.min().item(), radius.max().item()] == pytest.approx(
        [inner, outer], abs=(outer - inner) / 50 + 1e-6
    )
    assert cell.log_phase.exp().max().item() == pytest.approx(max_phase, rel=0.02)
    assert_close(radius**2 + cell.log_gain.exp() ** 2, torch.ones(500))


def test_min_gru_equals_its_parallel_form():
    layer, cell, xs = scrambled("min_gru")
    z = cell.gate(xs).sigmoid()
    kept = (1 - z).cumprod(0)
    assert_close(layer(xs)[0], kept * (z * cell.candidate(xs) / kept).cumsum(0))


def test_an_uncoupled_cornn_unit_is_a_damped_oscillator():
    gamma, epsilon, dt, steps = 4.0, 0.6, 0.004, 750
    layer = Recurrent("cornn", 1, 1, dt=dt, gamma=gamma, epsilon=epsilon, backend="eager")
    for parameter in layer.requires_grad_(False).parameters():
        parameter.fill_(0.5 if parameter.ndim == 1 else 0)
    t, omega = dt * torch.arange(1, steps + 1), math.sqrt(gamma - epsilon**2 / 4)
    ringing = torch.exp(-epsilon * t / 2) * ((omega * t).cos() + epsilon / 2 / omega * (omega * t).sin())
    expected = math.tanh(0.5) / gamma * (1 - ringing)
    assert_close(layer(torch.zeros(steps, 1, 1))[0].flatten(), expected, atol=1e-3, rtol=0)


def test_cornn_crosses_the_same_time_whatever_the_timescale():
    layer = Recurrent("cornn", 3, 4, backend="compiled")
    short, long = (layer.set_timescale(n).final(torch.ones(n, 1, 3)) for n in (800, 3200))
    assert_close(short, long, atol=2e-3, rtol=0)
    assert not torch.allclose(layer.final(torch.ones(800, 1, 3)), long, atol=0.05)


def test_cornn_follows_its_equations():
    _, cell, xs = scrambled("cornn", dt=0.25, gamma=2.0, epsilon=3.0)
    y, z = torch.randn(2, B, HIDDEN, dtype=torch.float64)
    weight = torch.cat([cell.input.weight, cell.position.weight, cell.velocity.weight], 1)
    new_z = z + (F.linear(torch.cat([xs[0], y, z], 1), weight, cell.input.bias).tanh() - 2 * y - 3 * z) / 4
    assert_close(cell(xs[0], (y, z)), (y + new_z / 4, new_z))


def test_lem_follows_its_equations():
    _, cell, xs = scrambled("lem", dt=0.25)
    y, z = torch.randn(2, B, HIDDEN, dtype=torch.float64)
    v, w = cell.input(xs[0]).chunk(4, 1), cell.recurrent(y).chunk(3, 1)
    dt, dt_bar = (v[0] + w[0]).sigmoid() / 4, (v[1] + w[1]).sigmoid() / 4
    new_z = (1 - dt) * z + dt * (v[2] + w[2]).tanh()
    new_y = (1 - dt_bar) * y + dt_bar * (v[3] + cell.read(new_z)).tanh()
    assert_close(cell(xs[0], (y, z)), (new_y, new_z))


@pytest.mark.parametrize("heads", [1, 2])
def test_slstm_and_its_gradients_equal_the_unstabilised_form(heads):
    layer, cell, xs = scrambled("slstm", heads=heads)
    h = c = n = torch.zeros(B, HIDDEN, dtype=torch.float64)
    for x in xs:
        gates = cell.input(x) + h @ torch.block_diag(*cell.recurrent)
        i, f, z, o = gates.view(B, heads, 4, -1).transpose(1, 2).flatten(2).unbind(1)
        c, n = f.sigmoid() * c + i.exp() * z.tanh(), f.sigmoid() * n + i.exp()
        h = o.sigmoid() * c / n
    found, expected = ((y, torch.autograd.grad(y.sum(), layer.parameters())) for y in (layer.final(xs), h))
    assert_close(found, expected)
    assert layer.float()(1e4 * xs.float())[0].isfinite().all()  # where exp(i) overflows or vanishes


@pytest.mark.parametrize("backend", ["eager", "compiled"])
def test_detach_stops_the_gradient_along_h_in_a_share_of_rows_and_changes_no_value(backend):
    layer, rows = Recurrent("lstm", INPUT, HIDDEN, detach=0.25, backend=backend), 2000
    xs, state = torch.randn(1, rows, INPUT), tuple(torch.randn(2, rows, HIDDEN, requires_grad=True))

    def run():
        ys, _ = layer(xs, (state,))
        return ys, *torch.autograd.grad(ys.sum(), state)

    ys, along_h, along_c = run()
    layer.eval()
    plain_ys, plain_h, plain_c = run()
    passed = along_h.any(1, keepdim=True)
    assert passed.float().mean() == pytest.approx(0.75, abs=0.04)
    assert plain_h.all()
    assert_close((ys, along_h, along_c), (plain_ys, plain_h * passed, plain_c))


def test_variational_dropout_reaches_an_h_that_may_be_detached():
    layer, _, xs = scrambled("lstm", detach=0.5, variational_dropout=0.5)
    assert not torch.allclose(layer(xs)[0], layer.eval()(xs)[0])


@pytest.mark.parametrize(
    "name", ["gru", "lstm", "ln_gru", "ln_lstm", "indrnn", "lmu", "lru", "min_gru", "lem", "slstm"]
)
def test_a_timescale_decides_how_long_the_first_input_lasts(name):
    def influence(timescale):
        torch.manual_seed(0)
        layer = Recurrent(name, 3, 32, backend="compiled").set_timescale(timescale).requires_grad_(False)
        xs = torch.randn(2000, 1, 3).repeat(1, 3, 1)
        xs[:5, 1] += 1
        ys = layer(xs)[0][-20:]
        return (ys[:, 1] - ys[:, 0]).abs().max()

    assert influence(10**6 if name == "lem" else 4000) > 10 * influence(2) + 1e-9


@pytest.mark.parametrize(
    ("name", "options", "setting"),
    [
        ("lstm", {"forget_bias": 2.0}, "input.bias"),
        ("ln_lstm", {"forget_bias": 2.0}, "input_norm.bias"),
        ("slstm", {"forget_bias": 2.0}, "input.bias"),
        ("indrnn", {"bound": 0.5}, "limit"),
        ("lmu", {"theta": 9}, "drift"),
        ("cornn", {"dt": 0.5}, "time_step"),
        ("lem", {"dt": 0.5}, "time_step"),
    ],
)
def test_an_option_wins_over_a_timescale(name, options, setting):
    def moves(cell):
        before = cell.state_dict()[setting].clone()
        cell.set_timescale(5000)
        return not torch.equal(cell.state_dict()[setting], before)

    assert moves(CELLS[name](INPUT, HIDDEN))
    assert not moves(CELLS[name](INPUT, HIDDEN, **options))


@pytest.mark.parametrize("name", ["gru", "lstm"])
def test_the_draws_of_chrono_initialisation_stay_as_released(name):
    layer = Recurrent(name, INPUT, HIDDEN, num_layers=2)
    torch.manual_seed(1)
    layer.set_timescale(784)
    torch.manual_seed(1)
    for cell in layer.cells:
        keep = torch.empty(HIDDEN).uniform_(0, math.log(784))
        write = -keep if name == "lstm" else torch.zeros(HIDDEN)
        assert torch.equal(cell.input.bias[: 2 * HIDDEN], torch.cat([write, keep]))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("lmu", {"theta": 0}, "theta must be a positive number"),
        ("lmu", {"order": 0}, "order must be at least 1"),
        ("lru", {"r_min": 0.9, "r_max": 0.5}, "r_min <= r_max"),
        ("lru", {"r_max": 1.5}, "r_max <= 1"),
        ("cornn", {"dt": "fast"}, "dt must be a positive number"),
        ("slstm", {"heads": 4}, "heads must divide hidden_size"),
        ("lstm", {"detach": 2}, "detach must be a probability"),
    ],
)
def test_wrong_options_are_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        CELLS[name](INPUT, HIDDEN, **options)
