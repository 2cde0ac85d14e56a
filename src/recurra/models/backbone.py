"""A recurrent backbone, as the `model` section of a recipe describes it."""

import inspect
from collections.abc import Callable
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, PositiveInt, ValidationInfo, field_validator, model_validator
from torch import nn

from recurra import plugins
from recurra.config import Config, Share, typed
from recurra.errors import InputError, suggest
from recurra.nn import CELLS, Recurrent

Option = Annotated[bool | int | float | str | None, BeforeValidator(typed)]


class BackboneConfig(Config):
    cell: str = "gru"
    hidden_size: Annotated[int, Field(gt=0, le=2**14)] = 128
    num_layers: Annotated[int, Field(gt=0, le=2**8)] = 1
    bidirectional: bool = False
    dropout: Share = 0.0
    input_dropout: Share = 0.0
    variational_dropout: Share = 0.0
    zoneout: Share = 0.0
    timescale: PositiveInt | None = None
    options: dict[str, Option] = Field(default={})

    @field_validator("cell")
    @classmethod
    def _known_cell(cls, cell: str, info: ValidationInfo) -> str:
        if cell in CELLS:
            return cell
        found = plugins.find("cell", cell, CELLS, info.context)
        if not callable(found.value) or isinstance(found.value, nn.Module):
            raise ValueError(f"{cell} is no cell. Name a class that takes (input_size, hidden_size).")
        return found.name

    @property
    def cell_type(self) -> Callable[..., nn.Module]:
        return CELLS.get(self.cell) or plugins.find("cell", self.cell, CELLS).value

    @model_validator(mode="after")
    def _known_options(self) -> Self:
        parameters = inspect.signature(self.cell_type).parameters
        if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return self
        known = list(parameters)[2:]
        for name in self.options:
            if name not in known:
                remedy = suggest(name, known) if known else "It takes none."
                raise ValueError(f"the {self.cell} cell has no option {name!r}. {remedy}")
        return self

    def build(self, input_size: int) -> Recurrent:
        def make_cell(width: int, hidden_size: int) -> nn.Module:
            cell = self.cell_type(width, hidden_size, **self.options)
            if not isinstance(cell, nn.Module):
                raise TypeError(f"it makes a {type(cell).__name__}, not a torch.nn.Module.")
            return cell

        shape = (input_size, self.hidden_size, self.num_layers, self.bidirectional)
        noise = self.model_dump(include={"dropout", "input_dropout", "variational_dropout", "zoneout"})
        try:
            layer = Recurrent(make_cell, *shape, **noise)
        except (TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            fault = f"model.options {self.options} do not suit" if self.options else "cannot build"
            raise InputError(f"{fault} the {self.cell} cell: {cause}") from error
        if self.timescale is not None:
            layer.set_timescale(self.timescale)
        return layer
