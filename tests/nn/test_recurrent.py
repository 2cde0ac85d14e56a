import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from recurra.compiler import tree
from recurra.nn import CELLS, Cell, Recurrent
from recurra.nn.recurrent import output_of

T, B, WIDTH = 6, 3, 7  # one width for input and state, so that layers share kernels


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make(cell="gru", **options):
    return Recurrent(cell, WIDTH, WIDTH, **{"backend": "compiled", **options})


def sequences(steps=T):
    return torch.randn(steps, B, WIDTH)


def row(state, index):
    return tree.map_leaves(lambda member: member[index : index + 1], state)


def by_hand(cell, xs, state=None):
    outputs = []
    for x in xs:
        state = cell(x) if state is None else cell(x, state)
        outputs.append(output_of(cell, state))
    return torch.stack(outputs), state


def with_gradients(ys, module):
    return ys, torch.autograd.grad(ys.sin().sum(), list(module.parameters()), allow_unused=True)


def assert_near(found, expected):
    assert_close(found, expected, atol=5e-5, rtol=2e-4)


class NeedsState(nn.Module):
    """A user's cell at its barest. Its submodule named `output` is no output method."""

    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.output = nn.Linear(input_size + hidden_size, hidden_size)

    def forward(self, x, h):
        return self.output(torch.cat([x, h], 1)).tanh()


class Average(Cell):
    """No weights, a nested state with an integer member, and an output of its own."""

    def initial_state(self, batch_size):
        return {"count": torch.zeros(batch_size, 1, dtype=torch.long), "sum": self.zeros(batch_size, WIDTH)}

    def forward(self, x, state):
        return {"count": state["count"] + 1, "sum": state["sum"] + x}

    def output(self, state):
        return state["sum"] / state["count"].clamp(min=1)


@pytest.mark.parametrize("cell", [*CELLS, nn.RNNCell, nn.GRUCell, nn.LSTMCell, NeedsState])
def test_a_layer_is_its_cell_in_a_loop(cell):
    layer, xs = make(cell), sequences()
    ys, state = layer(xs)
    expected, final = by_hand(layer.cells[0], xs, layer.initial_state(B)[0])
    assert_near(state, (final,))
    assert_near(with_gradients(ys, layer), with_gradients(expected, layer))
    assert_close(layer.last(state), ys[-1])


def test_a_nested_state_and_an_output_method():
    xs = sequences()
    assert_close(make(Average)(xs)[0], xs.cumsum(0) / torch.arange(1, T + 1)[:, None, None])


def test_layers_and_directions_match_torch():
    layer = make(nn.GRUCell, num_layers=2, bidirectional=True, batch_first=True)
    theirs = nn.GRU(WIDTH, WIDTH, 2, bidirectional=True, batch_first=True)
    theirs.load_state_dict(dict(zip(theirs.state_dict(), layer.parameters(), strict=True)))
    xs = sequences()
    ys, state = layer(xs)
    expected, h = theirs(xs)
    assert_close((ys, torch.stack(state)), (expected, h))
    assert_close(layer.last(state), torch.cat([h[-2], h[-1]], 1))
    assert layer.output_size == 2 * WIDTH


@pytest.mark.parametrize(("output", "width"), [("memory", 4), ("hidden", WIDTH)])
def test_layers_stack_on_the_cells_output_width(output, width):
    layer = make("lmn", num_layers=2, memory_size=4, output=output, backend="eager")
    assert layer(sequences())[0].shape[-1] == layer.output_size == width


@pytest.mark.parametrize("as_given", [list, torch.tensor])
def test_each_ragged_row_equals_its_run_alone(as_given):
    layer, xs, lengths = make(num_layers=2, bidirectional=True), sequences(), [6, 5, 3]
    for index, length in enumerate(lengths):
        xs[length:, index] = torch.nan
    ys, state = layer(xs, lengths=as_given(lengths))
    for index, length in enumerate(lengths):
        alone = layer(xs[:length, index : index + 1])
        assert_close((ys[:length, index : index + 1], row(state, index)), alone)
        assert not ys[length:, index].any()
    assert all(gradient.isfinite().all() for gradient in with_gradients(ys, layer)[1])


def test_an_empty_row_keeps_its_state_and_adds_no_gradient():
    layer, xs, first = make(), sequences(), (torch.randn(B, WIDTH),)
    ys, state = layer(xs, first, lengths=[4, 0, 6])
    assert_close(row(state, 1), row(first, 1))
    assert not ys[:, 1].any()
    without = layer(xs[:, ::2], (first[0][::2],), lengths=[4, 6])[0]
    assert_near(with_gradients(ys, layer)[1], with_gradients(without, layer)[1])


def test_no_steps():
    ys, state = make()(sequences(0))
    assert_close((ys, state), (torch.zeros(0, B, WIDTH), (torch.zeros(B, WIDTH),)))


@pytest.mark.parametrize("lengths", [None, [T, 4, T]])
def test_resets_split_a_row_into_episodes_in_both_directions(lengths):
    layer, xs = make(bidirectional=True, learn_initial_state=True), sequences().requires_grad_()
    for start in layer.starts.parameters():
        nn.init.normal_(start)
    resets = torch.zeros(T, B, dtype=torch.bool)
    resets[2, 0] = True
    ys, _ = layer(xs, lengths=lengths, resets=resets)
    assert_close(ys[:, :1], torch.cat([layer(xs[:2, :1])[0], layer(xs[2:, :1])[0]]))
    assert not torch.autograd.grad(ys[2:, 0].sum(), xs)[0][:2].any()


def test_a_reset_returns_to_the_initial_state_and_not_the_carried_one():
    layer, xs = make(batch_first=True), sequences().transpose(0, 1)
    resets = (torch.arange(T) == 2).expand(B, T)
    ys, _ = layer(xs, (torch.randn(B, WIDTH),), resets=resets)
    assert_close(ys[:, 2:], layer(xs[:, 2:])[0])


def test_a_reset_in_the_padding_is_ignored():
    layer, xs, first = make(bidirectional=True), sequences(), torch.randn(2, B, WIDTH).unbind()
    resets = (torch.arange(T) >= 4)[:, None].expand(T, B)
    assert_close(layer(xs, first, [4] * B, resets), layer(xs, first, [4] * B))


@pytest.mark.parametrize("options", [{}, {"zoneout": 0.3}, {"backend": "eager"}])
def test_whole_chunked_and_streamed_runs_are_equal(options):
    layer, xs = make("lstm", num_layers=2, **options).eval(), sequences()
    first = tree.map_leaves(torch.randn_like, layer.initial_state(B))
    whole = layer(xs, first)
    head, carried = layer(xs[:2], first)
    tail, state = layer(xs[2:], carried)
    assert_close((torch.cat([head, tail]), state), whole)
    stream = layer.stream(first)
    streamed = torch.stack([stream(x) for x in xs])
    assert_close((streamed, stream.state), whole)
    assert not streamed.requires_grad


def test_a_stream_resets_chosen_rows_and_follows_new_weights():
    layer, xs = make(), sequences()
    stream = layer.stream()
    stream(xs[0])
    stream.reset(torch.tensor([False, True, False]))
    y = stream(xs[1])
    assert_close(y[1], layer(xs[1:2])[0][0, 1])
    assert_close(y[0], layer(xs[:2])[0][1, 0])
    layer.load_state_dict(make().state_dict())
    stream.reset()
    assert_close(stream(xs[0, :1]), layer(xs[:1, :1])[0][0])


def test_a_stream_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match="reads the steps still to come"):
        make(bidirectional=True).stream()
    stream = make().stream()
    with pytest.raises(ValueError, match="takes one step"):
        stream(sequences())
    stream(torch.zeros(B, WIDTH))
    with pytest.raises(ValueError, match="holds 3 rows, but got 1"):
        stream(torch.zeros(1, WIDTH))


@pytest.mark.parametrize("cell", ["lstm", nn.LSTMCell])
def test_a_learned_initial_state_is_shared_by_rows_and_trained(cell):
    layer, xs = make(cell, learn_initial_state=True), sequences()
    learned = [nn.init.normal_(member) for member in layer.starts.parameters()]
    expected, _ = by_hand(layer.cells[0], xs, tuple(member.repeat(B, 1) for member in learned))
    assert_near(with_gradients(layer(xs)[0], layer.starts), with_gradients(expected, layer.starts))


def test_recompute_changes_no_gradient():
    layer, xs = make(), sequences(20)
    expected = with_gradients(layer(xs)[0], layer)
    layer.recompute = True
    assert_near(with_gradients(layer(xs)[0], layer), expected)


def test_a_reparametrised_weight_is_current_at_each_call():
    layer, xs = make(), sequences()
    cell = layer.cells[0]
    parametrizations.weight_norm(cell.recurrent)
    for _ in range(2):
        nn.init.uniform_(cell.recurrent.parametrizations.weight.original0)
        expected, _ = by_hand(cell, xs, cell.initial_state(B))
        assert_near(with_gradients(layer(xs)[0], layer), with_gradients(expected, layer))


def test_function_transforms():
    layer, xs, direction = make(backend="auto"), sequences(), sequences()

    def plain(xs):
        return by_hand(layer.cells[0], xs, xs.new_zeros(B, WIDTH))[0]

    for transform in (
        lambda f: torch.func.jacrev(f)(xs),
        lambda f: torch.func.jvp(f, (xs,), (direction,)),
        lambda f: torch.func.vmap(f)(torch.stack([xs, direction])),
    ):
        assert_near(transform(lambda xs: layer(xs)[0]), transform(plain))


def test_autocast_keeps_the_state_in_float32():
    layer, xs = make(), sequences()
    with torch.autocast("cpu", torch.bfloat16):
        _, state = layer(xs.bfloat16())
    assert_close(state, layer(xs)[1], atol=0.05, rtol=0.05)


@pytest.mark.parametrize("cell", ["gru", nn.GRUCell])
def test_copies_pickles_and_casts(cell):
    layer, xs = make(cell), sequences()
    expected = layer(xs)[0]
    assert_close(pickle.loads(pickle.dumps(layer))(xs)[0], expected)
    assert_close(copy.deepcopy(layer).double()(xs.double())[0].float(), expected)
    empty = make(cell, device="meta").to_empty(device="cpu")
    empty.load_state_dict(layer.state_dict())
    assert_close(empty(xs)[0], expected)


def test_threads_share_a_layer():
    layer, batches = make(), [sequences() for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(layer, batches)), [layer(xs) for xs in batches])


def test_looking_at_a_cell_leaves_its_mode_and_the_seed_alone():
    class Noisy(nn.RNNCell):
        def forward(self, x, h=None):
            return super().forward(x, h) + torch.randn(len(x), WIDTH)

    Noisy(WIDTH, WIDTH)
    expected = torch.rand(1)
    torch.manual_seed(0)
    assert make(Noisy).cells[0].training
    assert torch.rand(1) == expected


def test_a_cell_whose_first_state_is_unknown_is_refused():
    class StartsAtOne(nn.RNNCell):
        def forward(self, x, h=None):
            return super().forward(x, torch.ones(len(x), WIDTH) if h is None else h)

    class NeedsPair(nn.LSTMCell):
        def forward(self, x, state):
            h, c = state
            return super().forward(x, (h, c))

    for cell in (StartsAtOne, NeedsPair):
        with pytest.raises(ValueError, match=r"initial_state\(batch_size\)"):
            make(cell)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: make("lsmt"), ValueError, "Unknown cell 'lsmt'. Choose from: elman"),
        (lambda: make(nn.GRUCell(WIDTH, WIDTH)), TypeError, "Pass the cell's class"),
        (lambda: make(num_layers=0), ValueError, "num_layers must be at least 1"),
        (lambda: make(zoneout=1.5), ValueError, "zoneout must be a probability"),
        (lambda: make(bidirectonal=True), TypeError, "bidirectonal"),
        (lambda: make()(torch.zeros(T, WIDTH)), ValueError, r"xs must be \[T, B, 7\]"),
        (lambda: make()([sequences()]), TypeError, "Pad it and pass `lengths`"),
        (lambda: make()(sequences(), torch.zeros(1, B, WIDTH)), ValueError, "state must be a tuple of 1"),
        (lambda: make()(sequences(), resets=torch.zeros(T, B)), ValueError, "resets must be boolean"),
    ],
)
def test_wrong_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
