"""A listed layer's config, chosen by its `kind`."""

from collections.abc import Mapping
from typing import Any

from pydantic import BeforeValidator

from recurra.config import Config
from recurra.errors import suggest


def by_kind(kinds: Mapping[str, type[Config]], example: str) -> BeforeValidator:
    """Pydantic's own tagged unions would put the kind into the path of each faulty key."""

    def validate(section: Any) -> Config:
        if isinstance(section, Config) and type(section) in kinds.values():
            return section
        if not isinstance(section, Mapping) or "kind" not in section:
            raise ValueError(f"a layer needs a kind, as in {example}. Kinds: {', '.join(kinds)}.")
        if (kind := str(section["kind"])) not in kinds:
            raise ValueError(f"there is no kind of layer {kind!r}. {suggest(kind, kinds)}")
        known = kinds[kind].model_fields
        for key in section:
            if key not in known:
                owners = [name for name, config in kinds.items() if key in config.model_fields]
                remedy = f"It belongs to: {', '.join(owners)}." if owners else suggest(str(key), known)
                raise ValueError(f"a layer of kind {kind} has no key {key!r}. {remedy}")
        return kinds[kind].model_validate(section)

    return BeforeValidator(validate)
