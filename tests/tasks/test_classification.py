import pytest
import torch
from matplotlib.figure import Figure
from sklearn import metrics

from recurra.tasks.classification import draw_confusion, score


@pytest.mark.parametrize("count", [2, 3, 7])
def test_scores_are_those_of_scikit_learn(count):
    generator = torch.Generator().manual_seed(count)
    classes = torch.randint(count, (300,), generator=generator)
    logits = torch.randn(20, count, generator=generator)[torch.randint(20, (300,), generator=generator)]
    logits[:100] += torch.nn.functional.one_hot(classes[:100], count)  # Repeated rows make ties.
    chances, predicted = logits.double().softmax(1), logits.argmax(1)
    average = {"average": "binary" if count == 2 else "macro", "zero_division": 0}
    assert score(logits, classes) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(classes, predicted),
            "precision": metrics.precision_score(classes, predicted, **average),
            "recall": metrics.recall_score(classes, predicted, **average),
            "auc": metrics.roc_auc_score(
                classes, chances[:, 1] if count == 2 else chances, multi_class="ovr"
            ),
            "loss": metrics.log_loss(classes, chances),
        }
    )


def test_classes_that_do_not_occur_do_not_count():
    logits = torch.eye(5)[[0, 0, 1, 2]]
    scores = score(logits, torch.tensor([0, 1, 1, 1]))
    assert scores["precision"] == pytest.approx((1 / 2 + 1 + 0) / 3)
    assert scores["recall"] == pytest.approx((1 + 1 / 3 + 0) / 3)
    assert scores["auc"] == pytest.approx((2.5 / 3 + 2 / 3) / 2)


def test_one_class_alone_has_no_auc():
    assert score(torch.eye(2), torch.tensor([1, 1])).keys() == {"accuracy", "precision", "recall", "loss"}


def test_counts_are_white_only_on_dark_cells_when_none_is_zero():
    cells = torch.arange(4).repeat_interleave(torch.tensor([60, 20, 25, 50]))
    figure = Figure()
    draw_confusion(figure, cells % 2, cells // 2, ["no", "yes"])
    (axes,) = figure.axes
    image = axes.images[0]
    assert len(axes.texts) == 4
    for text in axes.texts:
        column, row = text.get_position()
        is_dark = image.norm(image.get_array()[row, column]) > 0.6
        assert text.get_color() == ("white" if is_dark else "black")
