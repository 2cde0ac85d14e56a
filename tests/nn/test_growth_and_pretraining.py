import pytest
import torch
from torch import nn
from torch.testing import assert_close

from recurra.nn import (
    Recurrent,
    add_memory_module,
    initialise_from_laes,
    initialise_from_unrolled,
    unrolled_like,
)
from recurra.nn.laes import LAES

LENGTHS = [9, 5, 7]


@pytest.fixture
def xs():
    torch.manual_seed(0)
    values = torch.randn(9, 3, 2, dtype=torch.float64)
    return values.masked_fill(torch.arange(9)[:, None, None] >= torch.tensor(LENGTHS)[:, None], torch.nan)


def network(cell, hidden_size, backend="eager", **options):
    layer = Recurrent(
        cell, 2, hidden_size, bidirectional=True, backend=backend, dtype=torch.float64, **options
    )
    return layer, nn.Linear(layer.output_size, 2, dtype=torch.float64)


def outputs(layer, readout, xs):
    return readout(layer(xs, lengths=LENGTHS)[0])


def train(layer, readout, xs, steps=1):
    optimiser = torch.optim.Adam([*layer.parameters(), *readout.parameters()], lr=0.02)
    for _ in range(steps):
        optimiser.zero_grad()
        (outputs(layer, readout, xs) - 1).square().sum().backward()
        optimiser.step()


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "compiled"},
        {"num_layers": 2, "learn_initial_state": True, "zoneout": 0.1},
        {"output": "hidden", "num_layers": 2},
    ],
)
def test_adding_a_module_changes_no_output_in_either_direction(xs, options):
    layer, readout = network("ms_lmn", 5, num_modules=3, active_modules=1, **options)
    for count in (2, 3):
        train(layer.eval(), readout, xs)
        before, given = outputs(layer, readout, xs), xs.clone()
        add_memory_module(layer, [(xs, LENGTHS)], readout)
        assert [cell.active_modules for cell in layer.cells] == [count] * len(layer.cells)
        assert torch.equal(outputs(layer, readout, xs), before)
        assert_close(xs, given, equal_nan=True)
    with pytest.raises(ValueError, match="All 3 modules are active"):
        add_memory_module(layer, [(xs, LENGTHS)], readout)


@pytest.mark.parametrize("direction", [0, 1])
def test_a_new_module_encodes_its_own_directions_hidden_states_at_its_own_steps(xs, direction):
    layer, readout = network("ms_lmn", 3, num_modules=2, module_size=15, active_modules=0, output="hidden")
    for _ in range(2):
        add_memory_module(layer, [(xs, LENGTHS)], readout)
    hidden, state = layer(xs, lengths=LENGTHS)
    keep, write, _ = layer.cells[direction].clocked.blocks(1)
    laes = LAES(3, 15).double()
    laes.load_state_dict({"A": write, "B": keep}, strict=False)
    rows = [hidden.chunk(2, dim=2)[direction][:length, row] for row, length in enumerate(LENGTHS)]
    rows = [(row.flip(0) if direction else row)[::2].detach() for row in rows]
    used = LAES.fit(rows, 15, centre=False).A.any(dim=1)
    for row, memory in zip(rows, state[direction][1][:, 15:], strict=True):
        assert_close(laes.decode((memory * used)[None], len(row))[:, 0], row)


def test_a_network_with_no_input_can_learn_after_growth():
    torch.manual_seed(0)
    layer, readout = network("ms_lmn", 4, num_modules=2, active_modules=0)
    silence = torch.zeros(9, 3, 2, dtype=torch.float64)
    for span in (slice(0, 2), slice(2, 4)):
        add_memory_module(layer, [silence], readout)
        train(layer, readout, silence, steps=2)
        assert readout.weight.grad[:, span].all()


@pytest.mark.parametrize("cell", ["elman", "lmn"])
def test_each_direction_starts_as_a_laes_of_what_it_reads(xs, cell):
    layer, _ = network(cell, 6)
    xs = xs * 1e-4  # Where tanh is linear.
    initialise_from_laes(layer, [(xs, LENGTHS)])
    rows = [xs[:length, row] for row, length in enumerate(LENGTHS)]
    for state, seen in zip(layer(xs, lengths=LENGTHS)[1], (rows, [row.flip(0) for row in rows]), strict=True):
        assert_close(state, LAES.fit(seen, 6).encode(seen), atol=1e-10, rtol=0)


@pytest.mark.parametrize("cell", ["elman", "lmn"])
def test_units_beyond_the_rank_of_the_inputs_can_still_learn(xs, cell):
    layer, readout = network(cell, 20)
    initialise_from_laes(layer, [(xs, LENGTHS)])
    train(layer, readout, xs)
    assert readout.weight.grad.all()


@pytest.mark.parametrize("output", ["memory", "hidden"])
def test_an_lmn_with_enough_memory_equals_its_unrolled_network(xs, output):
    layer, readout = network("lmn", 3, memory_size=24, num_layers=2, output=output)
    unrolled = unrolled_like(layer, window=3)
    its_readout = nn.Linear(unrolled.output_size, 2, dtype=torch.float64)
    train(unrolled, its_readout, xs)
    initialise_from_unrolled(layer, readout, unrolled, its_readout, [(xs, LENGTHS)])
    assert_close(outputs(layer, readout, xs), outputs(unrolled, its_readout, xs))


@pytest.mark.parametrize("start", [add_memory_module, initialise_from_laes])
def test_other_cells_are_refused(xs, start):
    with pytest.raises(TypeError, match="not GRUCell"):
        start(Recurrent("gru", 2, 3), [xs])
