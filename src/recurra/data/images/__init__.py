"""Images from IDX files, folders and arrays, as tensors of one size."""

from recurra.data.images.labelled import (
    MNIST,
    LabelledImages,
    as_pixels,
    bundled_digits,
    read_labelled,
    read_pixels,
)

__all__ = ["MNIST", "LabelledImages", "as_pixels", "bundled_digits", "read_labelled", "read_pixels"]
