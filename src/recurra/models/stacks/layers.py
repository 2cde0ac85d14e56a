"""A stack's layers as a recipe names them. `base.Layer` says what a built one offers.

Build each with `config.build(inputs, below)`, where `below` is the `emits` of the config before it, and
`centre` it on some of its inputs before it is pretrained.
"""

from collections.abc import Mapping
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator

from recurra.errors import suggest
from recurra.models.stacks.autoencoder import AutoencoderConfig, KSparseConfig, ZeroBiasConfig
from recurra.models.stacks.base import BaseLayerConfig, DenseConfig, Layer
from recurra.models.stacks.gated import GatedRBMConfig
from recurra.models.stacks.rbm import RBMConfig

__all__ = ["KINDS", "Layer", "LayerConfig"]

AnyKind = DenseConfig | RBMConfig | GatedRBMConfig | AutoencoderConfig | KSparseConfig | ZeroBiasConfig
KINDS: dict[str, type[BaseLayerConfig]] = {
    config.model_fields["kind"].default: config for config in get_args(AnyKind)
}


def _of_its_kind(section: Any) -> BaseLayerConfig:
    """Pydantic's own tagged unions would put the kind into the path of each faulty key."""
    if isinstance(section, BaseLayerConfig):
        return section
    if not isinstance(section, Mapping) or "kind" not in section:
        raise ValueError(f"a layer needs a kind, as in {{kind: rbm, width: 500}}. Kinds: {', '.join(KINDS)}.")
    kind = str(section["kind"])
    if kind not in KINDS:
        raise ValueError(f"there is no kind of layer {kind!r}. {suggest(kind, KINDS)}")
    known = KINDS[kind].model_fields
    for key in section:
        if key not in known:
            owners = [name for name, config in KINDS.items() if key in config.model_fields]
            remedy = f"It belongs to: {', '.join(owners)}." if owners else suggest(str(key), known)
            raise ValueError(f"a layer of kind {kind} has no key {key!r}. {remedy}")
    return KINDS[kind].model_validate(section)


LayerConfig = Annotated[AnyKind, BeforeValidator(_of_its_kind)]
