"""Classify an image from its pixels, read one a step in row order or in a fixed random one."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from recurra.config import Share
from recurra.data import images
from recurra.data.augment import Jitter
from recurra.data.batches import ShuffledBatches
from recurra.data.images import LabelledImages
from recurra.data.splits import Splits, hold_out, spread_out
from recurra.errors import InputError
from recurra.models.backbone import BackboneConfig
from recurra.models.classifier import SequenceClassifier
from recurra.tasks import classification
from recurra.tasks.base import DataConfig, Exportable, Facts, Picture, PlainStage, Recipe, Task
from recurra.tasks.samples import Sample, of_classes
from recurra.tasks.staging import backbone_stages
from recurra.training import Outcome, Scores, Stage, Team, TrainConfig, devices
from recurra.training.storage import digest
from recurra.training.team import ALONE

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

MISTAKES_DRAWN = (4, 6)  # Rows and columns.


class PixelData(DataConfig):
    source: Literal["digits", "mnist"] = "mnist"  # Used when there is no path.
    valid_share: Annotated[float, Field(gt=0, lt=1)] = 0.15
    jitter: Jitter = Jitter()
    permute: bool = False


class PixelTraining(TrainConfig):
    label_smoothing: Share = 0.0


class ImageRecipe(Recipe):
    data: PixelData = PixelData()
    train: PixelTraining = PixelTraining()


class PixelRecipe(ImageRecipe):
    model: BackboneConfig = BackboneConfig()


R = TypeVar("R", bound=ImageRecipe)


class PixelSequence(nn.Module):
    """Images [B, height, width], in the units of the training files, to standardised steps [T, B, 1]."""

    order: Tensor | None  # The pixel that each step reads.

    def __init__(self, facts: Facts) -> None:
        super().__init__()
        self.mean, self.deviation = facts["mean"], facts["deviation"]
        order = torch.tensor(facts["order"]) if "order" in facts else None
        self.register_buffer("order", order, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        steps = pixels.flatten(1).T
        if self.order is not None:
            steps = steps.index_select(0, self.order)
        return ((steps - self.mean) / self.deviation)[:, :, None]

    def pixels(self, steps: Tensor) -> Tensor:
        """The way back: [T, B, 1] to [B, T] in row order."""
        pixels = steps[:, :, 0].T * self.deviation + self.mean
        return pixels if self.order is None else pixels[:, self.order.argsort()]


class PixelClassifier(nn.Module):
    """Images [B, height, width], in the units of the training files, to logits [B, classes]."""

    def __init__(self, config: BackboneConfig, facts: Facts) -> None:
        super().__init__()
        self.sequence = PixelSequence(facts)
        backbone = config.build(input_size=1, steps=math.prod(facts["shape"]))
        self.classifier = SequenceClassifier(backbone, len(facts["labels"]))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classifier(self.sequence(pixels))


class PixelObjective(nn.Module):
    def __init__(self, model: nn.Module, recipe: ImageRecipe) -> None:
        super().__init__()
        self.model, self.jitter, self.smoothing = model, recipe.data.jitter, recipe.train.label_smoothing

    def forward(self, batch: tuple[Tensor, Tensor], carried: None) -> Outcome:
        pixels, classes = batch
        logits = self.model(self.jitter(pixels))
        return Outcome(functional.cross_entropy(logits, classes, label_smoothing=self.smoothing))


class ImageTask(Task[R, LabelledImages]):
    """All but the model and its stages, for any `model` from images to logits."""

    @staticmethod
    def read(recipe: R) -> Splits[LabelledImages]:
        data = recipe.data
        if data.path is None and data.source == "digits":
            rest, test = images.bundled_digits()
        else:
            folder = data.path or images.MNIST.fetch()
            rest, test = (images.read_labelled(folder, split) for split in ("train", "test"))
            _check_match(test, list(rest.images.shape[1:]), rest.labels.unique().tolist(), folder)
        held = hold_out(rest.labels, data.valid_share)
        if not held.any():
            raise InputError(
                f"data.valid_share={data.valid_share} leaves none of the {len(held)} training images "
                "for validation. Raise it, or add images."
            )
        return Splits(rest.select(~held), rest.select(held), test)

    @staticmethod
    def describe(recipe: R, train: LabelledImages) -> Facts:
        labels, counts = train.labels.unique(return_counts=True)
        pixels = train.images.flatten()
        pieces = pixels.split(2**20)  # Summed in float64 without holding all the data in it.
        mean = sum(piece.double().numpy().sum() for piece in pieces) / len(pixels)
        variance = sum(((piece.double().numpy() - mean) ** 2).sum() for piece in pieces) / len(pixels)
        facts = {
            "labels": labels.tolist(),
            "commonest_label": int(labels[counts.argmax()]),
            "shape": list(train.images.shape[1:]),
            "range": [float(pixels.min()), float(pixels.max())],
            "mean": float(mean),
            "deviation": float(variance**0.5) or 1.0,
        }
        if recipe.data.permute:  # The same for every seed, so that runs can be compared.
            facts["order"] = np.random.RandomState(0).permutation(train.images[0].numel()).tolist()
        return facts

    @staticmethod
    def fingerprint(examples: LabelledImages) -> str:
        return digest(examples._asdict())

    def evaluate(self, examples: LabelledImages) -> Scores:
        return self._score(examples, ALONE)

    def _score(self, examples: LabelledImages, team: Team) -> Scores:
        return classification.score(self._logits(examples.images, team), self._classes(examples))

    def baseline(self, examples: LabelledImages) -> Scores:
        return {"accuracy": classification.share(examples.labels == self.facts["commonest_label"])}

    def read_examples(self, path: Path) -> LabelledImages:
        examples = images.read_labelled(path, "test")
        _check_match(examples, self.facts["shape"], self.facts["labels"], path)
        self._check_units(examples.images, str(path))
        return examples

    def predict(self, inputs: Any) -> "DataFrame":
        origin = str(inputs) if isinstance(inputs, Path) else "the input"
        pixels = images.read_pixels(inputs) if isinstance(inputs, Path) else images.as_pixels(inputs, origin)
        height, width = self.facts["shape"]
        forms = ([height, width], [height * width], [1, height, width], [height, width, 1])
        if list(pixels.shape) not in forms and list(pixels.shape[1:]) not in forms:
            raise InputError(
                f"{origin} has the shape {list(pixels.shape)}, but the model reads {height}×{width} images. "
                f"Give [count, {height}, {width}] or [count, {height * width}]."
            )
        self._check_units(pixels, origin)
        return classification.predictions(self._logits(pixels.view(-1, height, width)), self.facts["labels"])

    def exportable(self) -> Exportable:
        (height, width), (low, high) = self.facts["shape"], self.facts["range"]
        pixels = torch.linspace(low, high, 2 * height * width).view(2, -1)
        return Exportable(self.model, pixels, "B" if self.recipe.data.permute else "BT", ["logits"])

    def samples(self, valid: LabelledImages, count: int) -> list[Sample]:
        shown = valid.select(spread_out(len(valid.labels), count))
        logits = self._logits(shown.images)
        return of_classes(shown.images, logits, self._classes(shown), self.facts["labels"])

    def pictures(self, valid: LabelledImages) -> dict[str, Picture]:
        predicted, classes = self._logits(valid.images).argmax(dim=1), self._classes(valid)
        confusion = partial(
            classification.draw_confusion, predicted=predicted, classes=classes, labels=self.facts["labels"]
        )
        pictures: dict[str, Picture] = {"Confusion on validation data": confusion}
        if (wrong := predicted != classes).any():
            mistakes = partial(self._draw_mistakes, examples=valid.select(wrong), predicted=predicted[wrong])
            pictures["Mistakes on validation data"] = mistakes
        return pictures

    def _draw_mistakes(self, figure: "Figure", examples: LabelledImages, predicted: Tensor) -> None:
        rows, columns = MISTAKES_DRAWN
        for index in range(min(len(predicted), rows * columns)):
            axes = figure.add_subplot(rows, columns, index + 1)
            axes.imshow(examples.images[index].numpy(), cmap="gray_r")
            axes.set_title(
                f"{examples.labels[index]} read as {self.facts['labels'][predicted[index]]}", size=8
            )
            axes.set_axis_off()

    def _classes(self, examples: LabelledImages) -> Tensor:
        return torch.searchsorted(torch.tensor(self.facts["labels"]), examples.labels)

    def _logits(self, pixels: Tensor, team: Team = ALONE) -> Tensor:
        return self._in_batches(self.model, pixels, team)

    def _in_batches(self, work: Callable[[Tensor], Tensor], rows: Tensor, team: Team = ALONE) -> Tensor:
        # With nothing saved for a backward pass, larger batches fit in the memory that training took.
        batches, device = rows.split(4 * self.recipe.train.batch_size), devices.device_of(self.model)
        return torch.cat(team.spread(lambda batch: work(devices.send(batch, device)).cpu(), batches))

    def _check_units(self, pixels: Tensor, origin: str) -> None:
        """Pixels from 0 to 1 given to a model of bytes, or the reverse, would get confident nonsense."""
        low, high = self.facts["range"]
        least, most = float(pixels.min()), float(pixels.max())
        span = (high - low) or 1.0
        if least < low - span or most > high + span or 0 < most - least < span / 7:
            raise InputError(
                f"the pixels of {origin} run from {least:g} to {most:g}, but the model was trained on "
                f"{low:g} to {high:g}. Scale them to that range."
            )


class PixelTask(ImageTask[PixelRecipe]):
    recipe_type = PixelRecipe
    model: PixelClassifier

    def __init__(self, recipe: PixelRecipe, facts: Facts) -> None:
        super().__init__(recipe, facts)
        self.model = PixelClassifier(recipe.model, facts)

    def stages(self, train: LabelledImages, valid: LabelledImages) -> list[Stage]:
        config = self.recipe.train
        batches = ShuffledBatches([train.images, self._classes(train)], config.batch_size, self.recipe.seed)
        objective = PixelObjective(self.model, self.recipe)
        score = partial(self._score, valid, Team.join())
        plain = PlainStage("train", config, classification.ACCURACY, batches, objective, score)
        return backbone_stages(plain, self.model.classifier, self.recipe.model)


def _check_match(test: LabelledImages, shape: list[int], labels: list[int], origin: Path) -> None:
    remedy = "Use files of the same data set."
    if list(test.images.shape[1:]) != shape:
        sizes = f"{list(test.images.shape[1:])}, but the training images {shape}"
        raise InputError(f"the test images in {origin} measure {sizes}. {remedy}")
    if unknown := set(test.labels.tolist()) - set(labels):
        raise InputError(
            f"a test image in {origin} has the label {min(unknown)}, unseen in training. {remedy}"
        )
