"""What the loop needs to know of a task: a sequence of stages over one model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from recurra.training.config import TrainConfig
from recurra.training.optimisers import Optimiser, make_optimiser

Scores = dict[str, float]


class Batches(Protocol):
    """Training data that can be entered at any position."""

    def __len__(self) -> int:
        """The number of batches in every epoch."""

    def size(self, batch: int) -> int:
        """The number of examples in that batch of every epoch, over all processes."""

    def epoch(self, index: int, start: int = 0, part: slice = slice(None)) -> Iterator[Any]:
        """The examples `part` of each batch of epoch `index`, from batch `start` on.

        It must not draw on the global generators.
        """


class Outcome(NamedTuple):
    """What an objective's `forward(batch, carried)` returns."""

    loss: Tensor
    carried: Any = None  # Tensors in plain tuples, lists and dicts; given, detached, to the next batch.


class Metric(NamedTuple):
    """The validation score that picks a stage's best weights."""

    name: str
    maximise: bool = False

    def gain(self, scores: Scores, other: Scores) -> float:
        """Positive when `scores` is the better."""
        difference = scores[self.name] - other[self.name]
        return difference if self.maximise else -difference


@dataclass
class Stage(ABC):
    """One phase of training. It starts from the best weights of the phase before."""

    name: str
    config: TrainConfig
    metric: Metric
    batches: Batches | None  # None for a closed-form stage, whose work is all in `prepare`.

    @abstractmethod
    def build(self) -> nn.Module:
        """Grow or freeze parts of the model, and return the objective: the module that computes the loss.

        This is replayed on resume, so it makes shapes only. The objective's own parameters and buffers,
        a teacher for example, are checkpointed with the model's.
        """

    def prepare(self) -> None:  # noqa: B027
        """Do one-off work that fills parameters or buffers. Its result is checkpointed, not replayed."""

    def optimiser(self, objective: nn.Module) -> Optimiser:
        return make_optimiser(objective, self.config)

    @abstractmethod
    def validate(self) -> Scores:
        """Score the model on validation data. Called in evaluation mode, without gradients.

        Every process calls it, so it may share the work out with `Team.spread`.
        """
