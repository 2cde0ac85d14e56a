"""Classify small images with a residual network that is trained from scratch."""

from recurra.data.batches import ShuffledBatches
from recurra.data.images.sets import ImageSet
from recurra.data.splits import Splits
from recurra.errors import InputError
from recurra.models.resnet import ResNet, ResNetConfig
from recurra.tasks.augmented import AugmentedLoss, AugmentedTraining, Mirroring, OwnImages, PixelClassifier
from recurra.tasks.base import Exportable, Facts
from recurra.tasks.image_classes import ImageSetClassifierTask, labels_of
from recurra.tasks.image_sets import ImageSetRecipe
from recurra.training import Stage


class ResNetModel(ResNetConfig, Mirroring):
    pass


class ResNetRecipe(ImageSetRecipe):
    data: OwnImages = OwnImages()
    model: ResNetModel = ResNetModel()
    train: AugmentedTraining = AugmentedTraining()


class ResNetTask(ImageSetClassifierTask[ResNetRecipe]):
    recipe_type = ResNetRecipe
    model: PixelClassifier

    def __init__(self, recipe: ResNetRecipe, facts: Facts) -> None:
        super().__init__(recipe, facts)
        network = ResNet(recipe.model, self.shape[0], len(facts["classes"]))
        self.model = PixelClassifier(network, facts, recipe.model.mirror and recipe.train.augment.flip)

    @staticmethod
    def needs_unit_range(recipe: ResNetRecipe) -> bool:
        return False

    @classmethod
    def read(cls, recipe: ResNetRecipe) -> Splits[ImageSet]:
        if recipe.data.path is None and recipe.data.source is None:
            raise InputError(
                "this task needs images. Set data.path to class folders, CIFAR's binary batches or arrays, "
                "or in Python pass data=."
            )
        return super().read(recipe)

    def stages(self, train: ImageSet, valid: ImageSet) -> list[Stage]:
        config = self.recipe.train
        batches = ShuffledBatches([train.images, labels_of(train)], config.batch_size, self.recipe.seed)
        loss = AugmentedLoss(self.model, config, strides_one_column=self.shape[2] <= 2)
        return [self.plain_stage(loss, batches, valid)]

    def exportable(self) -> Exportable:
        return self.model.exportable()
