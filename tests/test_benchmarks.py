"""The benchmarks compare like with like. Nothing here is timed."""

from importlib.util import find_spec

import pytest

from benchmarks import ours, scan
from benchmarks.case import Case, Shape
from benchmarks.cells import CELLS
from benchmarks.peers import plain
from benchmarks.recipes.workloads import workloads
from recurra import recipes

DENSE, RAGGED = Shape(6, 3, 7, 7), Shape(6, 3, 7, 7, ragged=True)


@pytest.mark.parametrize("shape", [DENSE, RAGGED], ids=str)
@pytest.mark.parametrize("name", CELLS)
def test_recurra_and_torch_agree_with_the_shared_mathematics(name, shape):
    contenders, excuses = scan.checked_contenders(Case(name, shape, training=True), ["torch.nn"])
    assert scan.OURS in contenders
    assert excuses == ({} if CELLS[name].native else {"torch.nn": "-"})


@pytest.mark.skipif(not (find_spec("onnx") and find_spec("onnxruntime")), reason="needs the bench extra")
@pytest.mark.parametrize("name", ["gru", "ln_lstm"])
def test_onnx_runtime_agrees(name):
    assert scan.checked_contenders(Case(name, RAGGED, training=False), ["onnxruntime"])[1] == {}


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_gradient_stops_the_run(factor):
    case = Case("gru", DENSE, training=True)
    results = ours.contender(case)()
    results[2] = results[2] * factor
    with pytest.raises(scan.DisagreementError, match="the gradient of recurrent"):
        scan.check(results, plain.eager(case)(), case)


def test_operations_are_counted_as_products():
    inference, training = (Case("lstm", Shape(2, 3, 5, 7), training).flops for training in (False, True))
    assert inference == 2 * 2 * 3 * 28 * (5 + 7)
    assert training == 2 * 2 * 3 * 28 * (2 * 5 + 3 * 7)


def test_every_recipe_has_a_workload():
    assert sorted(workloads()) == sorted(recipes.names())
