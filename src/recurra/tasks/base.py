"""What every task provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, NamedTuple, TypeVar

from pydantic import Field
from torch import Tensor, nn

from recurra.config import Config, Location
from recurra.data.splits import Examples, Splits
from recurra.errors import InputError
from recurra.tasks.generation import Generated, Request
from recurra.tasks.samples import Sample
from recurra.training import Scores, Stage, TrainConfig

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from recurra.tasks.conversation import Conversation

Facts = dict[str, Any]
Picture = Callable[["Figure"], None]


class DataConfig(Config):
    path: Location | None = None


class Recipe(Config):
    """The keys that all tasks share. Each task narrows `data` and `model`."""

    task: str
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    data: DataConfig = DataConfig()
    model: Config = Config()
    train: TrainConfig = TrainConfig()


class Exportable(NamedTuple):
    """The arguments of `recurra.export` for a task's model."""

    model: nn.Module
    example: Any
    axes: str | Mapping[str, str] | None = None
    outputs: list[str] | None = None


class Remarks(NamedTuple):
    """What a task adds to its result. Each part that is given is stored and shown in the report."""

    baselines: Mapping[str, Scores] | None = None  # By name. They are shown in place of the one baseline.
    verdict: str | None = None  # How the model did, in plain words.
    notes: Sequence[str] | None = None  # What reading decided or left out. Log these as you read.
    tables: Mapping[str, Mapping[str, Scores]] | None = None  # Further scores, by table and then by row.


R = TypeVar("R", bound=Recipe)


class Task(ABC, Generic[R, Examples]):
    """A job from files to a result. `Examples` is the task's own type for one split of its data.

    The constructor builds `model` from the recipe and the facts alone, so a stored run predicts without
    its training data. Whatever is learned later belongs in the model's parameters and buffers.
    """

    recipe_type: ClassVar[type[Recipe]]
    model: nn.Module

    def __init__(self, recipe: R, facts: Facts) -> None:
        self.recipe, self.facts = recipe, facts

    @staticmethod
    @abstractmethod
    def read(recipe: R) -> Splits[Examples]:
        """Read, check and split the data, so that bad files are refused before training starts."""

    @classmethod
    def reread(cls, recipe: R, facts: Facts, given: Any = None) -> Splits[Examples]:
        """The data of a stored run, or that `given` in memory. Its facts may say how it was first read."""
        return cls.read(recipe) if given is None else in_memory(cls, recipe).take(recipe, given)

    @staticmethod
    @abstractmethod
    def describe(recipe: R, train: Examples) -> Facts:
        """What the model needs to know of its training data (labels, scalers, a vocabulary), as JSON."""

    @staticmethod
    @abstractmethod
    def fingerprint(examples: Examples) -> str:
        """Text that changes when the data does."""

    @abstractmethod
    def stages(self, train: Examples, valid: Examples) -> list[Stage]: ...

    @abstractmethod
    def evaluate(self, examples: Examples) -> Scores:
        """Like `predict` and `pictures`, this is called in evaluation mode, without gradients."""

    @abstractmethod
    def baseline(self, examples: Examples) -> Scores:
        """The scores of a trivial method, to set beside the model's."""

    @abstractmethod
    def read_examples(self, path: Path) -> Examples:
        """Labelled data for `recurra eval RUN DATA`."""

    @abstractmethod
    def predict(self, inputs: Any) -> "DataFrame":
        """`inputs` is a `Path` or data in memory."""

    def remarks(self, test: Examples, scores: Scores) -> Remarks:
        """`scores` are the model's on `test`."""
        return Remarks()

    def samples(self, valid: Examples, count: int) -> list[Sample]:
        """Up to `count` predictions, on the same examples each time. Only the first process is asked."""
        return []

    def pictures(self, valid: Examples) -> dict[str, Picture]:
        """For the report: by title, functions that draw on an empty figure."""
        return {}

    def sample(self, request: Request) -> Generated:
        """What `recurra sample` writes. Draw from the global generators, which the caller has seeded."""
        raise InputError(
            f"the task {self.recipe.task} generates nothing, so it cannot be sampled. "
            "Use `recurra predict` for its outputs."
        )

    def converse(self) -> "Conversation":
        """A new talk for `recurra chat`, from the facts and the model alone."""
        raise InputError(
            f"the task {self.recipe.task} holds no conversation. Use `recurra predict` for its outputs."
        )

    def exportable(self) -> Exportable:
        """What `recurra export` writes: a module from the task's raw inputs to its outputs."""
        raise InputError(
            f"the task {self.recipe.task} does not define `exportable`. "
            "Export its model from Python: recurra.export(run.model, example, 'model.onnx')."
        )

    def restore(self, weights: Mapping[str, Tensor]) -> None:
        """Load the last stage's weights. A task whose stages add parts to the model adds them first."""
        self.model.load_state_dict(weights)


class InMemoryTask(Task[R, Examples]):
    """A task that takes a frame or arrays wherever it takes a path: in `take` and in `read_examples`."""

    needs: ClassVar[str]  # What `data.path` names.

    @classmethod
    def read(cls, recipe: R) -> Splits[Examples]:
        return cls.take(recipe, cls.source(recipe))

    @classmethod
    def source(cls, recipe: R, given: Any = None) -> Any:
        if given is None and recipe.data.path is None:
            raise InputError(
                f"this task needs {cls.needs}. Set data.path, or in Python pass data=. "
                "A run keeps no copy of data that was passed, so it needs that again to resume or be scored."
            )
        return recipe.data.path if given is None else given

    @classmethod
    @abstractmethod
    def take(cls, recipe: R, source: Any) -> Splits[Examples]:
        """As `read`, from a `Path` or from data in memory."""


def in_memory(task: type[Task], recipe: Recipe) -> type[InMemoryTask]:
    if not issubclass(task, InMemoryTask):
        raise InputError(f"the task {recipe.task} reads its data from files. Save it, and give its path.")
    return task


@dataclass
class PlainStage(Stage):
    """A stage whose objective needs no building. `work` is what it does once, as `prepare`."""

    objective: nn.Module
    score: Callable[[], Scores]
    work: Callable[[], None] | None = field(default=None, kw_only=True)

    def prepare(self) -> None:
        if self.work is not None:
            self.work()

    def build(self) -> nn.Module:
        return self.objective

    def validate(self) -> Scores:
        return self.score()
