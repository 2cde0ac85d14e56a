"""Image networks of timm and torchvision, by name. Shapes: B batch, C channels, H height, W width."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from recurra.errors import InputError, require_extra, suggest

TORCHVISION = "torchvision/"


class Features(nn.Module):
    """A network without its head: grey or colour images [B, C, H, W] from 0 to 1, to [B, `width`].

    Images are resized to `size` and standardised as the network's own training data was.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self, body: nn.Module, width: int, size: Sequence[int], mean: Sequence[float], std: Sequence[float]
    ) -> None:
        super().__init__()
        self.body, self.width, self.size = body, width, tuple(size)
        self.register_buffer("mean", torch.tensor(mean)[:, None, None], persistent=False)
        self.register_buffer("deviation", torch.tensor(std)[:, None, None], persistent=False)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.size:
            images = functional.interpolate(images, self.size, mode="bilinear", antialias=True)
        standard = (images - self.mean) / self.deviation  # One grey channel spreads to all three.
        return self.body(standard.contiguous(memory_format=torch.channels_last))


def load_features(name: str, pretrained: bool = True) -> Features:
    """`name` is `torchvision/NAME`, a timm model's name on the model hub, or a folder that holds one.

    Pretrained weights are downloaded once, into the library's own cache.
    """
    try:
        if name.startswith(TORCHVISION):
            return _of_torchvision(name.removeprefix(TORCHVISION), pretrained)
        return _of_timm(name, pretrained)
    except InputError:
        raise
    except Exception as error:  # Each library, and each client under it, has errors of its own.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"cannot load the network {name!r}: {cause}. Check the name and the connection, "
            "or give a folder with a timm model's config.json and model.safetensors."
        ) from error


def _of_timm(name: str, pretrained: bool) -> Features:
    require_extra("vision", "timm")
    import timm

    if Path(name).is_dir():
        source = f"local-dir:{name}"
    else:  # timm knows its own models' shapes without the network.
        own = name.removeprefix("timm/")
        source = f"hf-hub:{name}" if "/" in own else own
    body: Any = timm.create_model(source, pretrained=pretrained, num_classes=0)
    data = timm.data.resolve_model_data_config(body)
    width = getattr(body, "head_hidden_size", body.num_features)
    return Features(body, width, data["input_size"][1:], data["mean"], data["std"])


def _of_torchvision(name: str, pretrained: bool) -> Features:
    require_extra("vision", "torchvision")
    from torchvision import models

    if name not in (known := models.list_models(models)):
        raise InputError(f"torchvision has no classifier {name!r}. {suggest(name, known)}")
    weights = models.get_model_weights(name).DEFAULT
    with redirect_stdout(sys.stderr):  # It prints what it downloads.
        body = models.get_model(name, weights=weights if pretrained else None)
    if hasattr(body, "aux_logits"):  # In training, Inception would return several outputs.
        body.aux_logits = False
    dense = [(path, part) for path, part in body.named_modules() if isinstance(part, nn.Linear)]
    if not dense:
        raise InputError(f"torchvision's {name} has no dense head to remove. Choose another network.")
    path, head = dense[-1]
    body.set_submodule(path, nn.Identity())
    data = weights.transforms()
    return Features(body, head.in_features, data.crop_size * 2, data.mean, data.std)
