"""Sample predictions in the form that is stored: text, and small PNG pictures."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from PIL import Image
from torch import Tensor

from recurra.tasks.samples import Sample

MAX_CHARACTERS = 2000
SIDE = 96  # Of a picture, in pixels, at most.
COLUMNS, GAP = 8, 4


def encode(sample: Sample) -> dict[str, Any]:
    shown = {"png": _png(sample.input)} if isinstance(sample.input, Tensor) else {"text": _text(sample.input)}
    return shown | {
        "prediction": _text(sample.prediction),
        "target": None if sample.target is None else _text(sample.target),
        "confidence": sample.confidence,
    }


def as_text(samples: Sequence[dict[str, Any]]) -> str:
    lines = []
    for number, sample in enumerate(samples, start=1):
        confidence = "" if sample["confidence"] is None else f" ({sample['confidence']:.2f})"
        lines.append(f"{number}. {sample.get('text', '')}".rstrip())
        lines.append(f"   predicted  {sample['prediction']}{confidence}")
        lines += [] if sample["target"] is None else [f"   true       {sample['target']}"]
    return "\n".join(lines)


def as_sheet(samples: Sequence[dict[str, Any]]) -> tuple[bytes, int, int] | None:
    """The samples' pictures in rows, as one PNG with its width and height."""
    pictures = [Image.open(io.BytesIO(base64.b64decode(each["png"]))) for each in samples if "png" in each]
    if not pictures:
        return None
    zoom = SIDE // max(max(picture.size) for picture in pictures)
    width, height = (zoom * max(picture.size[axis] for picture in pictures) + GAP for axis in (0, 1))
    size = min(len(pictures), COLUMNS) * width - GAP, -(-len(pictures) // COLUMNS) * height - GAP
    sheet = Image.new("RGB", size, "white")
    for index, picture in enumerate(pictures):
        zoomed = picture.resize((zoom * picture.width, zoom * picture.height), Image.Resampling.NEAREST)
        sheet.paste(zoomed, (index % COLUMNS * width, index // COLUMNS * height))
    return _saved(sheet), *size


def _text(value: object) -> str:
    text = str(value).encode(errors="replace").decode()
    return text if len(text) <= MAX_CHARACTERS else f"{text[:MAX_CHARACTERS]}…"


def _png(image: Tensor) -> str:
    pixels = image.detach().cpu().float().nan_to_num()
    pixels = pixels.permute(1, 2, 0).squeeze(2) if pixels.ndim == 3 else pixels
    pixels = (pixels - pixels.min()) / ((pixels.max() - pixels.min()) or 1)
    picture = Image.fromarray(pixels.mul(255).round().byte().numpy())
    picture.thumbnail((SIDE, SIDE))
    return base64.b64encode(_saved(picture)).decode()


def _saved(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()
