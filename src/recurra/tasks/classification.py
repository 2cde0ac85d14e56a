"""Scores, predictions and pictures for any task that picks one class. Shapes: N examples, C classes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from recurra.training import Metric, Scores

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

ACCURACY = Metric("accuracy", maximise=True)
MAX_CLASSES_DRAWN = 30

Labels = Sequence[int] | Sequence[str]


def score(logits: Tensor, classes: Tensor) -> Scores:
    """`logits` is [N, C]; `classes` is [N], each from 0 to C - 1."""
    return {
        "accuracy": share(logits.argmax(dim=1) == classes),
        "loss": functional.cross_entropy(logits.double(), classes).item(),
    }


def share(mask: Tensor) -> float:
    return int(mask.sum()) / len(mask)


def predictions(logits: Tensor, labels: Labels) -> "DataFrame":
    """One row an example: the likeliest label, its probability, and that of every class."""
    from pandas import DataFrame

    probabilities = logits.softmax(dim=1)
    confidence, likeliest = probabilities.max(dim=1)
    table = DataFrame(probabilities.numpy(), columns=[f"p_{label}" for label in labels])
    table.insert(0, "label", [labels[index] for index in likeliest.tolist()])
    table.insert(1, "confidence", confidence.numpy())
    return table


def draw_confusion(figure: "Figure", predicted: Tensor, classes: Tensor, labels: Labels) -> None:
    """Of many classes, those with the most mistakes are drawn."""
    wrong = predicted != classes
    mistakes = torch.cat([predicted[wrong], classes[wrong]]).bincount(minlength=len(labels))
    shown = mistakes.argsort(descending=True, stable=True)[:MAX_CLASSES_DRAWN].sort().values
    counts = (classes == shown[:, None]).float() @ (predicted[:, None] == shown).float()

    axes = figure.subplots()
    shades = counts.log1p()  # Keeps a few mistakes visible beside a full diagonal.
    axes.imshow(shades.numpy(), cmap="Blues")
    names = [str(labels[index]) for index in shown.tolist()]
    axes.set_xticks(range(len(names)), names)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="predicted", ylabel="true")
    for row, column in counts.nonzero().tolist():
        colour = "white" if shades[row, column] > 0.6 * shades.max() else "black"
        size = min(8, 100 / len(names))
        axes.text(column, row, f"{counts[row, column]:.0f}", ha="center", va="center", c=colour, size=size)
