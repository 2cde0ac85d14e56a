import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from recurra import InputError
from recurra.data.images.decoding import CorruptImageError, decode, read_header

GREY = np.add.outer(np.arange(16) * 10, np.arange(24) * 4).astype(np.uint8)
COLOUR = np.stack([GREY, GREY[::-1], 255 - GREY], axis=2)


def saved(image, kind="PNG", **options):
    content = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(content, kind, **options)
    return content.getvalue()


def pixels(content, **options):
    return np.asarray(decode(content, "x", **options)).astype(int)


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "PPM", "WEBP"])
def test_lossless_formats_give_their_pixels(kind):
    assert pixels(saved(COLOUR, kind, lossless=True)).tolist() == COLOUR.tolist()


@pytest.mark.parametrize(
    ("image", "kind"),
    [
        (GREY.astype(np.uint16) * 257, "PNG"),
        (GREY.astype(np.uint16) * 257, "PPM"),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
        (GREY.astype(np.float32) / 255, "TIFF"),
        (Image.fromarray(GREY).convert("LA"), "PNG"),
    ],
)
def test_every_depth_of_grey_is_scaled_to_bytes(image, kind):
    assert read_header(saved(image, kind), "x") == ((16, 24), 1)
    assert pixels(saved(image, kind)).tolist() == GREY.tolist()


def test_floats_beyond_white_are_refused():
    with pytest.raises(InputError, match="x run from 0 to 242"):
        decode(saved(GREY.astype(np.float32), "TIFF"), "x")


def test_cmyk_and_palettes_become_rgb():
    cmyk = saved(Image.fromarray(COLOUR).convert("CMYK"), "JPEG", quality=100)
    assert np.abs(pixels(cmyk) - COLOUR).max() <= 2
    assert (pixels(saved(Image.fromarray(GREY).convert("P"))) == GREY[:, :, None]).all()


@pytest.mark.parametrize(("background", "shade"), [("white", 255), ("black", 0)])
def test_transparency_shows_the_background(background, shade):
    layer = np.array([[[10, 20, 30, 255], [10, 20, 30, 0], [100, 100, 100, 51]]], np.uint8)
    mixed = [20 + shade * 4 // 5] * 3
    assert pixels(saved(layer), background=background).tolist() == [[[10, 20, 30], [shade] * 3, mixed]]
    keyed = saved(np.array([[7, 9]], np.uint8), transparency=7)
    assert pixels(keyed, background=background).tolist() == [[shade, 9]]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_come_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(COLOUR, kind, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    assert expected.shape[:2] == read_header(content, "x").size == ((16, 24) if orientation < 5 else (24, 16))
    assert pixels(content).tolist() == expected.tolist()


def test_broken_metadata_does_not_hide_a_picture():
    assert pixels(saved(GREY, exif=b"Exif\0\0nonsense")).tolist() == GREY.tolist()


def test_a_jpeg_is_shrunk_as_it_is_decoded_but_not_too_far():
    exif = Image.Exif()
    exif[0x0112] = 6
    content = saved(np.zeros((160, 640), np.uint8), "JPEG", exif=exif)
    assert pixels(content, at_least=(150, 30)).shape == (160, 40)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "BMP", "GIF", "WEBP"])
def test_truncated_files_are_named(kind):
    content = saved(COLOUR, kind)
    for length in (0, 5, 30, len(content) * 3 // 4):
        with pytest.raises(CorruptImageError, match=r"^cat\.png is"):
            decode(content[:length], "cat.png")


@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_a_huge_picture_is_refused_from_its_header(side, recwarn):
    content = saved(GREY)
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    with pytest.raises(InputError, match="more than 80,000,000 pixels") as refusal:
        read_header(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:], "x")
    assert not isinstance(refusal.value, CorruptImageError)
    assert not recwarn
