import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.testing import assert_close

import recurra
from recurra.compiler import tree

T, B, INPUT, HIDDEN = 6, 3, 7, 7
KINDS = ["RNN", "GRU", "LSTM"]
VARIANTS = [
    ("RNN", {}),
    ("RNN", {"nonlinearity": "relu", "num_layers": 2}),
    ("GRU", {}),
    ("GRU", {"bias": False, "batch_first": True}),
    ("LSTM", {}),
    ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
    ("LSTM", {"proj_size": 3, "bidirectional": True}),
    ("LSTM", {"proj_size": 3, "bias": False}),
]
pytestmark = pytest.mark.filterwarnings(
    "ignore:LSTM with projections",
    "ignore:`torch.jit",
    "ignore::torch.jit.TracerWarning",
    "ignore:The tensor attributes self._flat_weights",
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pair(kind, **options):
    ours = getattr(recurra.nn, kind)(INPUT, HIDDEN, **options)
    theirs = getattr(nn, kind)(INPUT, HIDDEN, **options)
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def results_and_gradients(layer, xs, hx, lengths):
    sources = [xs, *tree.flatten(hx)[0], *layer.parameters()]
    if lengths:
        xs = pack_padded_sequence(xs, lengths, layer.batch_first, lengths == sorted(lengths, reverse=True))
    results = tree.flatten(layer(xs, hx))[0]
    loss = sum(result.sin().sum() for result in results if result.is_floating_point())
    return results, torch.autograd.grad(loss, sources)


@pytest.mark.parametrize("given_state", [False, True])
@pytest.mark.parametrize("form", ["batched", "unbatched", "sorted", "unsorted"])
@pytest.mark.parametrize(("kind", "options"), VARIANTS)
def test_results_and_gradients_match_torch(kind, options, form, given_state, scans):
    ours, theirs = pair(kind, **options)
    shape = (T,) if form == "unbatched" else (B, T) if ours.batch_first else (T, B)
    xs = torch.randn(*shape, INPUT, requires_grad=True)
    hx = tree.map_leaves(lambda h: torch.randn_like(h).requires_grad_(), theirs(xs)[1])
    arguments = xs, hx if given_state else None, {"sorted": [6, 5, 3], "unsorted": [2, 6, 1]}.get(form)
    expected = results_and_gradients(theirs, *arguments)
    assert_close(results_and_gradients(ours, *arguments), expected, atol=2e-5, rtol=1e-4)
    assert len(scans) == len(ours.all_weights)


@pytest.mark.parametrize(("kind", "options"), VARIANTS)
def test_one_seed_gives_torchs_parameters(kind, options):
    made = []
    for home in (recurra.nn, nn):
        torch.manual_seed(1)
        made.append(getattr(home, kind)(INPUT, HIDDEN, **options))
    assert_close(made[0].state_dict(), made[1].state_dict(), atol=0, rtol=0)
    assert repr(made[0]) == repr(made[1])


@pytest.mark.parametrize(("kind", "options"), VARIANTS)
def test_arguments_by_name_match_torch(kind, options, scans):
    ours, theirs = pair(kind, **options)
    xs = torch.randn(T, B, INPUT)
    expected = theirs(input=xs, hx=(hx := theirs(xs)[1]))
    assert_close(recurra.accelerate(theirs)(input=xs, hx=hx), expected)
    assert_close(ours(input=xs, hx=hx), expected)
    assert len(scans) == 2 * len(ours.all_weights)


def test_packed_input_gives_packed_output():
    packed = pack_padded_sequence(torch.randn(T, B, INPUT), [2, 6, 1], enforce_sorted=False)
    assert isinstance(recurra.nn.GRU(INPUT, HIDDEN)(packed)[0], PackedSequence)


@pytest.mark.parametrize("training", [True, False])
def test_dropout_between_layers_matches_torch(training):
    xs, outputs = torch.randn(T, B, INPUT), []
    for layer in pair("GRU", num_layers=3, dropout=0.5):
        torch.manual_seed(1)
        outputs.append(layer.train(training)(xs))
    assert_close(*outputs)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("xs", "h"),
    [
        (torch.zeros(T, B, INPUT + 1), None),
        (torch.zeros(INPUT), None),
        (torch.zeros(0, B, INPUT), None),
        (torch.zeros(T, B, INPUT, dtype=torch.float64), None),
        (torch.zeros(T, B, INPUT), torch.zeros(1, B + 1, HIDDEN)),
        (torch.zeros(T, B, INPUT), torch.zeros(B, HIDDEN)),
        (torch.zeros(T, INPUT), torch.zeros(1, 1, HIDDEN)),
    ],
)
def test_wrong_arguments_raise_torchs_errors(kind, xs, h):
    errors = []
    for layer in pair(kind):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            layer(xs, (h, h) if kind == "LSTM" and h is not None else h)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_strided_inputs_states_and_gradients():
    xs = torch.randn(INPUT, B, 2 * T, requires_grad=True)
    h = torch.randn(HIDDEN, requires_grad=True)
    incoming = torch.randn(HIDDEN, 1, T).permute(2, 1, 0).expand(T, B, HIDDEN)
    gradients = [
        torch.autograd.grad(layer(xs.permute(2, 1, 0)[::2], h.expand(1, B, HIDDEN))[0], [xs, h], incoming)
        for layer in pair("GRU")
    ]
    assert_close(*gradients)


def test_outputs_can_be_viewed_and_changed_in_place():
    xs, gradients = torch.randn(T, B, INPUT), []
    for layer in pair("GRU"):
        output, h = layer(xs)
        (output.relu_().view(T * B, HIDDEN).sum() + h.mul_(2).view(-1).sum()).backward()
        gradients.append(layer.weight_hh_l0.grad)
    assert_close(*gradients)


def test_a_weight_replaced_before_each_call_is_used():
    layers, xs = pair("LSTM"), torch.randn(T, B, INPUT)
    raw = layers[0].weight_hh_l0
    for layer in layers:
        del layer.weight_hh_l0
    for _ in range(2):
        mask, results = torch.rand_like(raw) < 0.5, []
        for layer in layers:
            layer.weight_hh_l0 = raw * mask
            output = layer(xs)[0]
            results.append((output, torch.autograd.grad(output.sum(), raw)))
        assert_close(*results)


def test_gradient_penalty():
    xs, gradients = torch.randn(T, B, INPUT, requires_grad=True), []
    for layer in pair("GRU"):
        (slope,) = torch.autograd.grad(layer(xs)[0].sum(), xs, create_graph=True)
        gradients.append(torch.autograd.grad(slope.square().sum(), list(layer.parameters())))
    assert_close(*gradients, atol=2e-5, rtol=1e-4)


def test_gradients_for_each_sample_by_vmap():
    ours, theirs = pair("LSTM")
    xs = torch.randn(B, T, INPUT)

    def loss(weights, x):
        return torch.func.functional_call(ours, weights, x)[0].sum()

    found = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(ours.named_parameters()), xs)
    expected = [torch.autograd.grad(theirs(x)[0].sum(), theirs.weight_hh_l0)[0] for x in xs]
    assert_close(found["weight_hh_l0"], torch.stack(expected))


@pytest.mark.parametrize("input_type", [torch.float32, torch.bfloat16])
def test_autocast_keeps_the_state_in_float32(input_type):
    ours, theirs = pair("LSTM")
    xs = torch.randn(T, B, INPUT)
    with torch.autocast("cpu", torch.bfloat16):
        output, state = ours(xs.to(input_type))
    assert_close(state, theirs(xs)[1], atol=0.03, rtol=0.03)
    output.sum().backward()
    assert ours.weight_hh_l0.grad.isfinite().all()


@pytest.mark.parametrize(("dtype", "scanned"), [(torch.float64, 1), (torch.bfloat16, 0)])
def test_other_weight_types(dtype, scanned, scans):
    xs = torch.randn(T, B, INPUT, dtype=dtype)
    assert_close(*(layer(xs) for layer in pair("GRU", dtype=dtype)))
    assert len(scans) == scanned


def test_copies_and_pickles_run():
    layer, xs = recurra.nn.LSTM(INPUT, HIDDEN), torch.randn(T, B, INPUT)
    expected = layer(xs)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert type(twin) is recurra.nn.LSTM
        assert_close(twin(xs), expected)


def test_export_holds_torchs_operator():
    ours, theirs = pair("LSTM")
    xs = torch.randn(T, B, INPUT)
    program = torch.export.export(ours, (xs,))
    assert "aten.lstm" in str(program.graph)
    assert_close(program.module()(xs), theirs(xs))


@pytest.mark.parametrize("convert", [torch.jit.trace, lambda layer, xs: torch.jit.script(layer)])
def test_torchscript_runs_at_other_lengths(convert):
    ours, theirs = pair("LSTM")
    saved = io.BytesIO()
    torch.jit.save(convert(ours, torch.randn(T, B, INPUT)), saved)
    loaded = torch.jit.load(io.BytesIO(saved.getvalue()))
    for steps in (3, 17):
        xs = torch.randn(steps, B, INPUT)
        run = loaded.forward if hasattr(loaded, "forward") else loaded.forward__0
        assert_close(run(xs), theirs(xs))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_uses_cudnn(scans):
    xs = torch.randn(T, B, INPUT, device="cuda")
    assert_close(*(layer(xs) for layer in pair("LSTM", device="cuda")))
    assert not scans
