import pytest
import torch

from recurra import InputError
from recurra.models.backbone import BackboneConfig
from recurra.models.classifier import SequenceClassifier
from recurra.nn import CELLS
from recurra.runs.recipe import resolve


@pytest.mark.parametrize("cell", CELLS)
def test_a_padded_row_is_classified_as_it_is_alone(cell):
    torch.manual_seed(0)
    config = BackboneConfig(cell=cell, hidden_size=5, bidirectional=True, timescale=10)
    model, xs = SequenceClassifier(config.build(2), classes=3), torch.randn(7, 2, 2)
    with torch.no_grad():
        torch.testing.assert_close(model(xs, torch.tensor([7, 4]))[1:], model(xs[:4, 1:]))


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_timescale_lets_the_first_step_reach_the_last(cell):
    def influence(timescale):
        torch.manual_seed(0)
        layer = BackboneConfig(cell=cell, hidden_size=16, timescale=timescale).build(1)
        xs = torch.randn(200, 4, 1)
        with torch.no_grad():
            return (layer(xs)[0][-1] - layer(torch.cat([xs[:1] + 1, xs[1:]]))[0][-1]).abs().max()

    assert influence(None) < 1e-6
    assert influence(200) > 1e-4


def test_options_reach_the_cell_with_their_types():
    options = {"memory_size": "3", "output": "memory", "orthogonal": "False"}
    (cell,) = BackboneConfig(cell="lmn", options=options).build(1).cells
    assert (cell.memory_size, cell.orthogonal) == (3, False)


def test_a_bad_option_value_is_the_users_fault():
    with pytest.raises(InputError, match="memory_size must be an integer"):
        BackboneConfig(cell="lmn", options={"memory_size": "big"}).build(1)


def test_an_empty_section_drops_a_recipes_options():
    other_cell = ["model.cell=gru", "model.grow_every=null"]
    with pytest.raises(InputError, match=r"no option 'num_modules'.*model\.options=\{\}"):
        resolve("iam-ondb", other_cell)
    assert resolve("iam-ondb", [*other_cell, "model.options={}"]).model.options == {}
