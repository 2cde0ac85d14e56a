"""Classify images with a network that the recipe lists layer by layer."""

from typing import Literal

from torch import Tensor, nn

from recurra.data.batches import ShuffledBatches
from recurra.data.images.sets import ImageSet
from recurra.data.splits import Splits
from recurra.errors import InputError
from recurra.models.layer_lists.network import LayerList, LayerListConfig
from recurra.tasks.base import Exportable, Facts
from recurra.tasks.classification import ClassTraining
from recurra.tasks.image_classes import ImageSetClassifierTask, labels_of
from recurra.tasks.image_sets import ImageData, ImageSetRecipe
from recurra.training import Outcome, Stage


class LayerListData(ImageData):
    source: Literal["digits", "mnist"] | None = None  # type: ignore[assignment]


class LayerListRecipe(ImageSetRecipe):
    data: LayerListData = LayerListData()
    model: LayerListConfig
    train: ClassTraining = ClassTraining()


class LayerListObjective(nn.Module):
    def __init__(self, model: LayerList, smoothing: float) -> None:
        super().__init__()
        self.model, self.smoothing = model, smoothing

    def forward(self, batch: tuple[Tensor, Tensor], carried: None) -> Outcome:
        pixels, classes = batch
        return Outcome(self.model.cost(self.model(pixels), classes, self.smoothing))


class LayerListTask(ImageSetClassifierTask[LayerListRecipe]):
    recipe_type = LayerListRecipe
    model: LayerList

    def __init__(self, recipe: LayerListRecipe, facts: Facts) -> None:
        super().__init__(recipe, facts)
        self.model = LayerList(recipe.model, self.scale, self.shape, len(facts["classes"]))

    @staticmethod
    def needs_unit_range(recipe: LayerListRecipe) -> bool:
        return False

    @classmethod
    def read(cls, recipe: LayerListRecipe) -> Splits[ImageSet]:
        if recipe.data.path is None and recipe.data.source is None:
            raise InputError(
                f"this network needs images, and only MNIST is downloaded. Set data.path to {cls.needs}, "
                "or data.source=mnist, or in Python pass data=."
            )
        return super().read(recipe)

    def stages(self, train: ImageSet, valid: ImageSet) -> list[Stage]:
        config = self.recipe.train
        batches = ShuffledBatches([train.images, labels_of(train)], config.batch_size, self.recipe.seed)
        return [self.plain_stage(LayerListObjective(self.model, config.label_smoothing), batches, valid)]

    def exportable(self) -> Exportable:
        return self.exported(self.model, ["logits"])
