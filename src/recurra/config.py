"""The base of every section of a recipe."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator


class Config(BaseModel):
    """Typed, immutable settings that refuse unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_section(cls, section: Any) -> Any:
        """In YAML, a heading with no lines under it is null."""
        return {} if section is None else section


def _absolute(path: Path) -> Path:
    """Paths are stored absolute, so that a run resumes from any working directory."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's own raises on `~unknown`)


Share = Annotated[float, Field(ge=0, lt=1)]
Location = Annotated[Path, AfterValidator(_absolute)]
