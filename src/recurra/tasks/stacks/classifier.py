"""Classify images with a pretrained stack under a softmax or an SVM."""

from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from recurra.config import Config, Share
from recurra.data.images.sets import ImageSet
from recurra.data.splits import spread_out
from recurra.models.stacks.network import StackClassifier
from recurra.models.svm import SVMHead
from recurra.nn.dense import Linear
from recurra.tasks import classification
from recurra.tasks.base import Exportable, Facts, Picture
from recurra.tasks.image_sets import PixelScale
from recurra.tasks.samples import Sample, of_classes
from recurra.tasks.stacks.base import StackTask, with_files
from recurra.tasks.stacks.config import StackConfig, StackRecipe
from recurra.training import Metric, Scores, Team, TrainConfig, devices

if TYPE_CHECKING:
    from pandas import DataFrame


class SVMHeadConfig(Config):
    c: PositiveFloat = 100.0
    squared: bool = True


class ClassifierConfig(StackConfig):
    head: Literal["softmax", "svm"] = "softmax"
    svm: SVMHeadConfig = SVMHeadConfig()


class ClassifierTraining(TrainConfig):
    label_smoothing: Share = 0.0  # Of the softmax.


class DeepBeliefRecipe(StackRecipe):
    model: ClassifierConfig
    train: ClassifierTraining = ClassifierTraining()


class ImageScorer(nn.Module):
    """Images in the units of the training files to a score for each class."""

    def __init__(self, model: StackClassifier, scale: PixelScale) -> None:
        super().__init__()
        self.model, self.scale = model, scale

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(self.scale(pixels).flatten(1))


class DeepBeliefTask(StackTask[DeepBeliefRecipe]):
    recipe_type = DeepBeliefRecipe
    model: StackClassifier
    # Near 1% error, a few validation images decide the accuracy, and it picks a lucky early epoch.
    metric = Metric("objective")
    needs_labels = True

    def __init__(self, recipe: DeepBeliefRecipe, facts: Facts) -> None:
        super().__init__(recipe, facts)
        config = recipe.model
        sizes = config.layers[-1].layer.width, len(facts["classes"])
        head = SVMHead(*sizes, config.svm.c, config.svm.squared) if config.head == "svm" else Linear(*sizes)
        self.model = StackClassifier(*self.stack_arguments(), head)
        self.scorer = ImageScorer(self.model, self.scale)

    def loss(self, *batch: Tensor) -> Tensor:
        pixels, classes = batch
        return self._objective(self.scorer(pixels), classes)

    def _objective(self, scores: Tensor, classes: Tensor) -> Tensor:
        if isinstance(self.model.head, SVMHead):
            return self.model.head.loss(scores, classes)
        return functional.cross_entropy(scores, classes, label_smoothing=self.recipe.train.label_smoothing)

    def score(self, examples: ImageSet, team: Team) -> Scores:
        scores, classes = self.in_batches(self.scorer, examples.images, team), _labels(examples)
        objective = self._objective(*devices.send((scores, classes), devices.device_of(self.model)))
        return classification.score(scores, classes) | {"objective": objective.item()}

    def baseline(self, examples: ImageSet) -> Scores:
        return {"accuracy": classification.share(_labels(examples) == self.facts["commonest_class"])}

    def predict(self, inputs: Any) -> "DataFrame":
        images = self.inputs(inputs)
        scores = self.in_batches(self.scorer, images.images)
        return with_files(classification.predictions(scores, self.facts["classes"]), images)

    def exportable(self) -> Exportable:
        return self.exported(self.scorer, ["logits"])

    def samples(self, valid: ImageSet, count: int) -> list[Sample]:
        shown = valid.select(spread_out(len(valid), count))
        pictures = shown.images if self.shape[0] == 3 else shown.images.float().mean(dim=1)
        scores = self.in_batches(self.scorer, shown.images)
        return of_classes(pictures, scores, _labels(shown), self.facts["classes"])

    def pictures(self, valid: ImageSet) -> dict[str, Picture]:
        predicted = self.in_batches(self.scorer, valid.images).argmax(dim=1)
        confusion = partial(
            classification.draw_confusion,
            predicted=predicted,
            classes=_labels(valid),
            labels=self.facts["classes"],
        )
        return {"Confusion on validation data": confusion} | super().pictures(valid)


def _labels(examples: ImageSet) -> Tensor:
    assert examples.labels is not None  # The task needs labels, so reading has refused images without.
    return examples.labels
