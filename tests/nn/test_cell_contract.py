"""What every shipped cell does inside a layer."""

import copy

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import recurra
from recurra.models.classifier import SequenceClassifier
from recurra.nn import CELLS, Recurrent

T, B, INPUT, HIDDEN = 6, 3, 3, 4
VARIANTS = {
    **{name: (name, {}) for name in CELLS},
    "parallel lmu": ("lmu", {"feedback": False, "channels": 2, "order": 3}),
    "slstm heads": ("slstm", {"heads": 2}),
}
NO_STATE_IN_A_PRODUCT = {"indrnn", "lru", "min_gru", "parallel lmu"}

every_cell = pytest.mark.parametrize("variant", VARIANTS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make(variant, **options):
    """Shaken, since some weights start at zero."""
    name, own = VARIANTS[variant]
    layer = Recurrent(name, INPUT, HIDDEN, **{"backend": "compiled", **own, **options})
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return layer


def sequences(steps=T):
    return torch.randn(steps, B, INPUT)


def assert_near(found, expected):
    assert_close(found, expected, atol=1e-4, rtol=5e-4)


def gradients(loss, layer):
    return torch.autograd.grad(loss, list(layer.parameters()))


@every_cell
def test_compiled_equals_eager_on_ragged_rows_in_both_directions(variant):
    layer, xs, lengths = make(variant, bidirectional=True), sequences(), torch.tensor([T, 2, 4])
    xs[torch.arange(T)[:, None] >= lengths] = torch.nan

    def results(backend):
        layer.backend = backend
        ys, state = layer(xs, lengths=lengths)
        return ys, state, gradients(ys.sin().sum() + layer.last(state).sum(), layer)

    assert_near(results("compiled"), results("eager"))


@every_cell
def test_chunks_and_a_stream_equal_the_whole(variant):
    layer, xs = make(variant), sequences()
    ys, state = layer(xs)
    head, carried = layer(xs[:3])
    with torch.no_grad():
        tail, final = layer(xs[3:], carried)
    assert_near((torch.cat([head, tail]), final), (ys, state))
    stream = layer.stream()
    assert_near((torch.stack([stream(x) for x in xs]), stream.state), (ys, state))


@every_cell
def test_zoneout_and_variational_dropout_act(variant):
    layer, xs = make(variant, backend="eager"), sequences()
    plain, _ = layer(xs)
    for noise in ("zoneout", "variational_dropout"):
        noisy = copy.deepcopy(layer)
        setattr(noisy, noise, 0.5)
        if noise == "variational_dropout" and variant in NO_STATE_IN_A_PRODUCT:
            with pytest.raises(ValueError, match="would do nothing"):
                noisy(xs)
        else:
            assert not torch.allclose(noisy(xs)[0], plain)
    layer.backend, layer.zoneout = "compiled", 0.3
    layer.variational_dropout = 0.0 if variant in NO_STATE_IN_A_PRODUCT else 0.3
    assert all(gradient.isfinite().all() for gradient in gradients(layer(xs)[0].sum(), layer))


@pytest.mark.parametrize("timescale", [None, 784])
@pytest.mark.parametrize("name", CELLS)
def test_a_fresh_cell_has_finite_gradients_over_784_steps_that_start_blank(name, timescale):
    layer, xs = Recurrent(name, INPUT, HIDDEN, backend="compiled"), sequences(784)
    if timescale:
        layer.set_timescale(timescale)
    xs[:150] = 0
    assert all(gradient.isfinite().all() for gradient in gradients(layer(xs)[0].mean(), layer))


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("name", ["ln_lstm", "indrnn", "lmu", "lru", "slstm"])
def test_a_cell_with_no_input_is_fused(name):
    layer, xs = Recurrent(name, 0, HIDDEN), torch.empty(T, B, 0)

    def results(backend):
        layer.backend = backend
        ys, _ = layer(xs)
        return ys, torch.autograd.grad(ys.cos().sum() + ys.sum(), layer.parameters(), materialize_grads=True)

    assert_near(results("compiled"), results("eager"))


@pytest.mark.parametrize("name", CELLS)
def test_the_state_dict_holds_all_that_a_timescale_sets(name):
    saved, loaded = (Recurrent(name, INPUT, HIDDEN, backend="eager") for _ in range(2))
    loaded.load_state_dict(saved.set_timescale(5000).state_dict())
    xs = sequences()
    assert_close(loaded(xs), saved(xs), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("variant", "options"),
    [("lru", {"bidirectional": True}), ("gru", {"num_layers": 2, "batch_first": True})],
)
def test_final_is_the_last_output(variant, options):
    layer, xs, lengths = make(variant, **options), sequences(B), [3, 1, 2]
    found, expected = layer.final(xs, lengths), layer.last(layer(xs, lengths=lengths)[1])
    assert_near((found, gradients(found.sum(), layer)), (expected, gradients(expected.sum(), layer)))
    assert layer(xs, outputs=False)[0] is None


def test_a_hook_sees_every_output_even_under_final():
    layer, xs, seen = make("gru"), sequences(), []
    expected, _ = layer(xs)
    layer.register_forward_hook(lambda _layer, _inputs, result: seen.append(result[0]))
    layer.final(xs)
    assert_close(seen, [expected])


def test_a_double_backward_gives_output_the_weights_of_the_forward():
    layer, xs = make("lru"), sequences()
    weights = {name: (2 * weight).detach().requires_grad_() for name, weight in layer.named_parameters()}

    def second_order(backend):
        layer.backend = backend
        ys, _ = torch.func.functional_call(layer, weights, xs)
        first = torch.autograd.grad(ys.sin().sum(), list(weights.values()), create_graph=True)
        return torch.autograd.grad(sum(each.square().mean() for each in first), list(weights.values()))

    assert_near(second_order("compiled"), second_order("eager"))


@pytest.mark.parametrize("variant", ["lstm", "lru", "parallel lmu", "slstm heads"])
def test_a_classifier_exports_to_onnx(variant, tmp_path):
    model, file = SequenceClassifier(make(variant), classes=2), tmp_path / "model.onnx"
    recurra.export(model, sequences(), file)
    xs = sequences(11)
    (logits,) = onnxruntime.InferenceSession(file).run(None, {"xs": xs.numpy()})
    assert_near(torch.from_numpy(logits), model(xs))


def test_a_users_cell_may_have_a_timescale_or_none():
    class Leaky(nn.RNNCell):
        def set_timescale(self, steps):
            self.bias_ih.fill_(steps)

    layer = Recurrent(Leaky, INPUT, HIDDEN, num_layers=2).set_timescale(7)
    assert [cell.bias_ih.tolist() for cell in layer.cells] == [[7] * HIDDEN] * 2
    layer = Recurrent(nn.RNNCell, INPUT, HIDDEN)
    before = copy.deepcopy(layer.state_dict())
    assert_close(layer.set_timescale(7).state_dict(), before)
