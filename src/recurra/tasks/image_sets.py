"""The base of tasks that learn from images of one size, held in memory."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from recurra.data.images import labelled, ranges, sources
from recurra.data.images.config import Conversion
from recurra.data.images.fitting import fit_array
from recurra.data.images.sets import ImageSet, Shape, Span
from recurra.data.images.splitting import at_most, set_aside
from recurra.data.splits import Splits
from recurra.errors import InputError
from recurra.tasks.base import DataConfig, Facts, InMemoryTask, Recipe
from recurra.training import Team, devices
from recurra.training.storage import digest
from recurra.training.team import ALONE

log = logging.getLogger(__name__)

Part = Annotated[float, Field(gt=0, lt=1)]


class ImageData(Conversion, DataConfig):
    source: Literal["digits", "mnist"] = "mnist"  # Used when there is no path.
    valid_share: Part = 0.1  # Of the training images, where the source has no validation split.
    test_share: Part = 0.1  # Likewise.
    limit: PositiveInt | None = None  # The most images to train on.


class ImageSetRecipe(Recipe):
    data: ImageData = ImageData()


R = TypeVar("R", bound=ImageSetRecipe)


class PixelScale(nn.Module):
    """Stored pixels [..., C, H, W] to floats in the model's units: 0 to 1, or standardised.

    It has no parameters or buffers, so it serves tensors on any device and adds nothing to the weights.
    """

    def __init__(self, facts: Facts) -> None:
        super().__init__()
        self.low, self.high = facts["range"]
        self.mean, self.deviation = facts.get("mean"), facts.get("deviation")
        self._moments: dict[torch.device, Tensor] = {}

    def forward(self, pixels: Tensor) -> Tensor:
        if self.mean is not None:
            mean, deviation = self._moments_on(pixels.device)
            return (pixels - mean) / deviation
        return (pixels.float() - self.low if self.low else pixels.float()) / (self.high - self.low)

    def inverse(self, values: Tensor) -> Tensor:
        """The way back, to floats in the units of the training files."""
        if self.mean is not None:
            mean, deviation = self._moments_on(values.device)
            return values * deviation + mean
        return values.float() * (self.high - self.low) + self.low

    def to_unit(self, values: Tensor) -> Tensor:
        """From the model's units to 0 to 1, for pictures."""
        if self.mean is not None:
            values = (self.inverse(values) - self.low) / ((self.high - self.low) or 1.0)
        return values.float().clamp(0, 1)

    def _moments_on(self, device: torch.device) -> Tensor:
        if device in self._moments:
            return self._moments[device]
        moments = torch.tensor([self.mean, self.deviation], device=device)[:, :, None, None]
        if not torch.compiler.is_compiling():
            self._moments[device] = moments
        return moments


class ImageSetTask(InMemoryTask[R, ImageSet]):
    """Reads, checks and converts. Its facts: `shape` [C, H, W], `classes`, `commonest_class`, `range`."""

    needs = "IDX files, an image folder or an array"
    needs_labels: ClassVar[bool] = False

    def __init__(self, recipe: R, facts: Facts) -> None:
        super().__init__(recipe, facts)
        self.scale = PixelScale(facts)

    @staticmethod
    def needs_unit_range(recipe: R) -> bool:
        """Whether the model has no meaning for values outside 0 to 1, as under a Bernoulli likelihood."""
        return True

    @classmethod
    def read(cls, recipe: R) -> Splits[ImageSet]:
        data = recipe.data
        if data.path is None and data.source == "digits":
            return cls._split(recipe, labelled.digit_readers())
        return cls.take(recipe, data.path or labelled.MNIST.fetch())

    @classmethod
    def take(cls, recipe: R, source: Any) -> Splits[ImageSet]:
        return cls._split(recipe, sources.readers(source, recipe.data))

    @classmethod
    def _split(cls, recipe: R, readers: dict[str, sources.Reader]) -> Splits[ImageSet]:
        data = recipe.data
        if data.standardise and cls.needs_unit_range(recipe):
            raise InputError(
                f"this {recipe.task} model needs values from 0 to 1, which data.standardise would not give. "
                "Set data.range in its place, or choose a model of unbounded values, such as a Gaussian one."
            )
        if "train" not in readers:
            raise InputError(f"the data has only {' and '.join(readers)} images. Add a train split.")
        train = ranges.with_span(readers["train"](None), data)
        shape = (data.planes or train.shape[0], *(data.size or train.shape[1:]))
        train = _fitted(train, shape, data)
        if cls.needs_labels:
            train = train.among(train.classes)
        parts = {}
        for split, share in (("test", data.test_share), ("valid", data.valid_share)):
            if split not in readers:
                train, parts[split] = set_aside(train, share, split.replace("valid", "validation"))
                continue
            found = _fitted(ranges.in_span(readers[split](shape), train.span, data), shape, data)
            parts[split] = cls._classed(found, train.classes)
        return Splits(at_most(train, data.limit), **parts)

    @classmethod
    def _classed(cls, found: ImageSet, classes: Any) -> ImageSet:
        """A task that needs no labels may be tested on new classes, as in anomaly detection."""
        if cls.needs_labels or (
            found.labels is not None and {*map(str, found.classes)} <= {*map(str, classes)}
        ):
            return found.among(classes)
        return found.unlabelled()

    @staticmethod
    def describe(recipe: R, train: ImageSet) -> Facts:
        facts: Facts = {
            "shape": list(train.shape),
            "classes": list(train.classes),
            "commonest_class": None if train.labels is None else int(train.labels.bincount().argmax()),
            "range": list(train.span or ranges.extremes(train)),
            "bounded": train.span is not None,
        }
        if recipe.data.standardise:
            facts["mean"], facts["deviation"] = _moments(train.images)
        return facts

    @staticmethod
    def fingerprint(examples: ImageSet) -> str:
        tensors = {"images": examples.images}
        if examples.labels is not None:
            tensors[f"labels of {list(examples.classes)}"] = examples.labels
        return digest(tensors)

    def read_examples(self, path: Path) -> ImageSet:
        found = self._converted(sources.held_back(path, self.recipe.data, self.shape))
        return self._classed(found, self.facts["classes"])

    def inputs(self, inputs: Any) -> ImageSet:
        """What `predict` was given, in the shape and the stored units of the training images."""
        return self._converted(sources.read_all(inputs, self.recipe.data, self.shape)).unlabelled()

    @property
    def shape(self) -> Shape:
        channels, height, width = self.facts["shape"]
        return channels, height, width

    def in_batches(
        self, work: Callable[[Tensor], Any], images: Tensor, team: Team = ALONE, size: int | None = None
    ) -> Any:
        """`work` on batches of `images`, sent as they are to the model's device. The results are joined on
        the CPU: a tensor, or a tuple or dict of them."""
        device = devices.device_of(self.model)
        # With nothing saved for a backward pass, larger batches fit in the memory that training took.
        batches = images.split(size or 4 * self.recipe.train.batch_size)
        parts = team.spread(
            lambda batch: devices.map_tensors(Tensor.cpu, work(devices.send(batch, device))), batches
        )
        if isinstance(parts[0], dict):
            return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return (
            torch.cat(parts)
            if isinstance(parts[0], Tensor)
            else tuple(map(torch.cat, zip(*parts, strict=True)))
        )

    def _converted(self, found: ImageSet) -> ImageSet:
        return as_in_training(found, self.facts, self.recipe.data)


def as_in_training(found: ImageSet, facts: Facts, data: Conversion) -> ImageSet:
    """In the shape and the stored units of the images that `facts` describe."""
    low, high = facts["range"]
    span: Span | None = (low, high) if facts["bounded"] else None
    if span is None:
        ranges.check_similar(found, (low, high))
    return _fitted(ranges.in_span(found, span, data), tuple(facts["shape"]), data)


def _fitted(found: ImageSet, shape: Shape, data: Conversion) -> ImageSet:
    if found.shape == shape:
        return found
    black = (found.span or ranges.extremes(found))[0]
    images = found.images if 0 <= black <= 255 else found.images.float()
    return replace(found, images=fit_array(images, shape, data.method, black, found.origin))


def _moments(images: Tensor) -> tuple[list[float], list[float]]:
    """Of each channel, summed in float64 without holding all the data in it."""
    pieces, count = images.split(max(1, 2**20 // images[0].numel())), images[:, 0].numel()
    mean = sum(piece.double().numpy().sum(axis=(0, 2, 3)) for piece in pieces) / count
    squares = sum(
        ((piece.double().numpy() - mean[:, None, None]) ** 2).sum(axis=(0, 2, 3)) for piece in pieces
    )
    return mean.tolist(), [float(each / count) ** 0.5 or 1.0 for each in squares]
