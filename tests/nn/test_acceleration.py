import copy
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import recurra

T, B, WIDTH = 6, 3, 7
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::torch.jit.TracerWarning",
    "ignore:The tensor attributes",
    "ignore:Exporting a model to ONNX with a batch_size",
    "ignore:torch.quantize_per_tensor",
)


class Tagger(nn.Module):
    def __init__(self, home=nn):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.gru, self.lstm = (kind(WIDTH, WIDTH) for kind in (home.RNN, home.GRU, home.LSTM))

    def forward(self, xs):
        return self.lstm(self.gru(self.rnn(xs)[0])[0])[0]


class Inheriting(nn.LSTM):
    pass


class Residual(nn.GRU):
    def forward(self, xs, scale=1.0):
        return xs + scale * super().forward(xs)[0]


@pytest.fixture
def xs():
    return torch.randn(T, B, WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def fast():
    return recurra.accelerate(Tagger())


@pytest.fixture(params=["accelerated", "drop-ins"])
def either(request, fast):
    return fast if request.param == "accelerated" else Tagger(recurra.nn)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_classes_parameters_hooks_and_results_stay(xs, scans):
    model, seen = Tagger(), []
    expected, parameters = model(xs), list(model.parameters())
    hook = model.gru.register_forward_hook(lambda *_: seen.append(1))
    assert recurra.accelerate(recurra.accelerate(model)) is model
    assert [type(layer) for layer in model.children()] == [nn.RNN, nn.GRU, nn.LSTM]
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert inspect.signature(model.lstm.forward) == inspect.signature(Tagger().lstm.forward)
    model.lstm.flatten_parameters()
    assert_close(model(xs), expected)
    hook.remove()
    model(xs)
    assert (len(seen), len(scans)) == (1, 6)


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_layer_that_takes_anothers_attributes_runs_itself(is_hooked, fast, xs):
    twin = nn.LSTM(WIDTH, WIDTH)
    twin.__setstate__(vars(fast.lstm))
    twin.batch_first = True
    if is_hooked:
        twin.register_forward_hook(lambda *_: None)
    assert_close(twin(xs.transpose(0, 1))[1], Tagger().lstm(xs)[1])


def test_other_instances_are_untouched_even_after_an_error(fast, xs, scans):
    with pytest.raises(RuntimeError, match="input_size"):
        fast(xs[..., 1:])
    Tagger()(xs)
    assert not scans


@pytest.mark.parametrize(("kind", "options"), [(Inheriting, {}), (Residual, {"scale": 2.0})])
def test_subclasses_gain(kind, options, xs, scans):
    layer = kind(WIDTH, WIDTH)
    expected = layer(xs, **options)
    assert_close(recurra.accelerate(layer)(xs, **options), expected)
    assert (type(layer), len(scans)) == (kind, 1)


def test_a_replaced_forward_is_kept_and_named():
    model = Tagger()
    model.gru.forward = print
    with pytest.warns(UserWarning, match="gru is left as it is"):
        assert recurra.accelerate(model).gru.forward is print


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), saved_and_loaded]
)
def test_a_copy_is_fast_and_runs_itself(duplicate, either, xs, scans):
    twin = duplicate(duplicate(either.lstm))
    twin.batch_first = True
    assert type(twin) is type(either.lstm)
    assert_close(twin(xs.transpose(0, 1))[1], Tagger().lstm(xs)[1])
    assert len(scans) == 1


def test_a_data_parallel_replica_runs_its_own_weights(fast, xs, scans):
    replica, other = fast.gru._replicate_for_data_parallel(), nn.GRU(WIDTH, WIDTH)
    for name, weight in other.named_parameters():
        setattr(replica, name, weight.clone())
    assert_close(replica(xs), other(xs))
    assert len(scans) == 1


def test_functional_call(fast, xs, scans):
    weights = {name: weight * 2 for name, weight in fast.named_parameters()}
    assert_close(*(torch.func.functional_call(model, weights, xs) for model in (fast, Tagger())))
    assert_close(fast(xs), Tagger()(xs))
    assert len(scans) == 6


@pytest.mark.parametrize("is_first", [True, False])
def test_a_parametrisation_before_or_after(is_first, xs, scans):
    layer = nn.GRU(WIDTH, WIDTH)
    layer = parametrizations.weight_norm(recurra.accelerate(layer) if is_first else layer, "weight_hh_l0")
    recurra.accelerate(layer)
    with torch.no_grad():
        layer(xs)
        twin = copy.deepcopy(layer)
        twin.parametrizations.weight_hh_l0.original0.mul_(1.5)
    for each in layer, twin:
        assert_close(each(xs), nn.GRU.forward(each, xs))
    assert len(scans) == 3
    assert type(parametrize.remove_parametrizations(layer, "weight_hh_l0")) is nn.GRU


def test_pruning(fast, xs):
    models = fast, Tagger()
    for model in models:
        prune.l1_unstructured(model.lstm, "weight_hh_l0", 0.5)
    assert_close(*(model(xs) for model in models))


def test_a_model_is_freed_without_the_cycle_collector(xs):
    gc.disable()
    try:
        model = copy.deepcopy(recurra.accelerate(Tagger()))
        references = [weakref.ref(each) for each in (model.lstm, model.lstm.weight_hh_l0)]
        del model
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_forward_outlives_its_layer(xs, scans):
    forward = recurra.accelerate(Tagger()).lstm.forward
    assert_close(forward(xs), Tagger().lstm(xs))
    assert len(scans) == 1


def test_dynamic_quantisation(fast, xs):
    quantised = [torch.ao.quantization.quantize_dynamic(model.eval()) for model in (fast, Tagger())]
    assert type(quantised[0].lstm) is type(quantised[1].lstm) is not nn.LSTM
    assert_close(*(model(xs) for model in quantised))


def test_fx(either, xs, scans):
    assert_close(torch.fx.symbolic_trace(either)(xs), Tagger()(xs))
    assert len(scans) == 3


def test_torchs_operation_counter(either, xs):
    counts = []
    for model in either, Tagger():
        with FlopCounterMode(display=False) as counter:
            model(xs).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_opacus(fast):
    validator = pytest.importorskip("opacus.validators").ModuleValidator
    assert len(validator.validate(fast)) == len(validator.validate(Tagger())) > 0
    assert repr(validator.fix(fast)) == repr(validator.fix(Tagger()))


def test_ptflops(fast):
    count = pytest.importorskip("ptflops").get_model_complexity_info
    assert count(fast, (T, WIDTH), False, False) == count(Tagger(), (T, WIDTH), False, False) != (None, None)


@pytest.mark.parametrize("convert", [torch.jit.trace, lambda model, xs: torch.jit.script(model)])
def test_torchscript_leaves_the_model_fast(convert, either, xs, scans):
    torch.jit.save(convert(either, xs), file := io.BytesIO())
    assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(xs[:4]), Tagger()(xs[:4]))
    scans.clear()
    either(xs)
    assert len(scans) == 3


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_free_batch_holds_torchs_operators(strict, either, xs):
    free = ({1: torch.export.Dim.AUTO},)
    programs = [torch.export.export(m, (xs,), dynamic_shapes=free, strict=strict) for m in (either, Tagger())]
    assert "aten.lstm" in str(programs[0].graph)
    assert programs[0].state_dict.keys() == programs[1].state_dict.keys()
    assert_close(*(program.module()(xs[:, :2]) for program in programs))


@pytest.mark.parametrize("dynamo", [False, True])
def test_torchs_onnx_exporters_write_the_operators(dynamo, fast, xs, tmp_path):
    onnx = pytest.importorskip("onnx")
    free = {"dynamic_shapes": ({0: torch.export.Dim.AUTO},)} if dynamo else {}
    torch.onnx.export(fast.lstm.eval(), (xs,), tmp_path / "model.onnx", dynamo=dynamo, **free)
    assert "LSTM" in {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}


@pytest.mark.parametrize("allow_rnn", [False, True])
def test_torch_compile(allow_rnn, either, xs, scans):
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=allow_rnn):
        assert_close(torch.compile(either, backend="eager", fullgraph=True)(xs), Tagger()(xs))
    assert len(scans) == 3


@pytest.mark.skipif(torch.__version__ < "2.14", reason="older Dynamo guards on which object a forward is")
def test_instances_share_one_compiled_graph(xs):
    torch.compiler.reset()
    graphs = []
    run = torch.compile(lambda model: model(xs), backend=lambda graph, _: graphs.append(1) or graph)
    models = [recurra.accelerate(Tagger()) for _ in range(2)]
    nn.init.zeros_(models[1].lstm.weight_hh_l0)
    assert_close([run(model) for model in models], [model(xs) for model in models])
    assert len(graphs) == 1


def test_a_pickle_of_a_drop_in_by_its_stored_name_loads():
    assert pickle.loads(b"crecurra.nn.drop_ins\nLSTM\n.") is recurra.nn.LSTM
