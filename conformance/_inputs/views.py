"""From a picture to the model's input: cropping, scaling, augmenting and normalising."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from conformance._recipes.schema import Data

if TYPE_CHECKING:
    from conformance._contract import Array

_CROP_ATTEMPTS = 10


def view(picture: Image.Image, data: Data, random: np.random.RandomState | None) -> Array:
    """[3, size, size]. It is augmented if `random` is given."""
    size = data.image_size
    if random is None or data.augment == "none":
        return normalised(_centre(picture, size, data.centre_share), data)
    if data.augment == "pad_crop":
        margin = size // 8
        padded = np.pad(
            _centre(picture, size, data.centre_share), [(margin, margin)] * 2 + [(0, 0)]
        )
        top, left = random.randint(0, 2 * margin + 1, 2, dtype=np.int32)
        pixels = padded[top : top + size, left : left + size]
    else:
        pixels = _resized_crop(picture, size, random)
    return normalised(pixels[:, ::-1] if random.random_sample() < 0.5 else pixels, data)


def view_less_mean(picture: Image.Image, size: int, mean: Array) -> Array:
    """The centre of (pixel - mean) / 255, with the picture first brought to the mean's size."""
    side = mean.shape[1]
    centre = slice((side - size) // 2, (side - size) // 2 + size)
    pixels = _centre(picture, side, 1.0).transpose(2, 0, 1)
    return np.asarray((pixels - mean)[:, centre, centre] / np.float32(255))


def normalised(pixels: Array, data: Data) -> Array:
    scaled = (pixels / 255 - data.mean) / data.std
    return np.ascontiguousarray(scaled.transpose(2, 0, 1), np.float32)


def _centre(picture: Image.Image, size: int, share: float) -> Array:
    side = max(1, round(min(picture.size) * share))
    left, top = ((length - side) // 2 for length in picture.size)
    return _scaled(picture, left, top, side, side, size)


def _resized_crop(picture: Image.Image, size: int, random: np.random.RandomState) -> Array:
    """8% to all of the area, at an aspect ratio of up to 4 to 3 either way."""
    for _ in range(_CROP_ATTEMPTS):
        share, stretch, turn, x, y = random.random_sample(5)
        area, ratio = picture.width * picture.height * (0.08 + 0.92 * share), 1 + stretch / 3
        long, short = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        width, height = (long, short) if turn < 0.5 else (short, long)
        if 0 < width <= picture.width and 0 < height <= picture.height:
            left, top = int(x * (picture.width - width + 1)), int(y * (picture.height - height + 1))
            return _scaled(picture, left, top, width, height, size)
    return _centre(picture, size, 1.0)


def _scaled(picture: Image.Image, left: int, top: int, width: int, height: int, size: int) -> Array:
    cropped = picture.crop((left, top, left + width, top + height))
    return np.asarray(cropped.resize((size, size), Image.Resampling.BILINEAR))
