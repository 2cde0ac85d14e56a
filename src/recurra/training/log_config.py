"""The `train.log` section of a recipe: ways to watch a run. None of them changes its result."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import Field, PositiveInt, field_validator

from recurra.config import Config


class LogConfig(Config):
    tensorboard: bool = False
    visdom: str | None = None  # The server's address.
    samples: Annotated[int, Field(ge=0, le=256)] = 8
    layers_every: PositiveInt | None = None

    @field_validator("visdom")
    @classmethod
    def _plain_address(cls, address: str | None) -> str | None:
        if address is None:
            return None
        parts = urlsplit(address)
        if "@" in address or parts.query:
            raise ValueError("the address is stored in the run, so it must hold no password or token.")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError(f"give the server's address, such as http://localhost:8097, not {address!r}.")
        return address.rstrip("/")
