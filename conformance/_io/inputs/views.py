"""From an image to the model's input: cropping, scaling, augmenting and normalising."""

import math

import numpy as np
from PIL import Image

from conformance._core.contract import Array
from conformance._io.recipes.schema import DataTable

_CROP_ATTEMPTS = 10


def view(image: Image.Image, data: DataTable, random: np.random.RandomState | None) -> Array:
    """[3, size, size]. It is augmented if `random` is given."""
    size = data.image_size
    if random is None or data.augment == "none":
        return normalised(_centre(image, size, data.centre_share), data)
    if data.augment == "pad_crop":
        margin = size // 8
        padded = np.pad(_centre(image, size, data.centre_share), [(margin, margin)] * 2 + [(0, 0)])
        top, left = random.randint(0, 2 * margin + 1, 2, dtype=np.int32)
        pixels = padded[top : top + size, left : left + size]
    else:
        pixels = _resized_crop(image, size, random)
    return normalised(pixels[:, ::-1] if random.random_sample() < 0.5 else pixels, data)


def view_less_mean(image: Image.Image, size: int, mean: Array) -> Array:
    """The centre of (pixel - mean) / 255, with the image first brought to the mean's size."""
    side = mean.shape[1]
    centre = slice((side - size) // 2, (side - size) // 2 + size)
    pixels = _centre(image, side, 1.0).transpose(2, 0, 1)
    return np.asarray((pixels - mean)[:, centre, centre] / np.float32(255))


def normalised(pixels: Array, data: DataTable) -> Array:
    scaled = (pixels / 255 - data.mean) / data.std
    return np.ascontiguousarray(scaled.transpose(2, 0, 1), np.float32)


def _centre(image: Image.Image, size: int, share: float) -> Array:
    side = max(1, round(min(image.size) * share))
    left, top = ((length - side) // 2 for length in image.size)
    return _scaled(image, left, top, side, side, size)


def _resized_crop(image: Image.Image, size: int, random: np.random.RandomState) -> Array:
    """8% to all of the area, at an aspect ratio of up to 4 to 3 either way."""
    for _ in range(_CROP_ATTEMPTS):
        share, stretch, turn, x, y = random.random_sample(5)
        area, ratio = image.width * image.height * (0.08 + 0.92 * share), 1 + stretch / 3
        long, short = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        width, height = (long, short) if turn < 0.5 else (short, long)
        if 0 < width <= image.width and 0 < height <= image.height:
            left, top = int(x * (image.width - width + 1)), int(y * (image.height - height + 1))
            return _scaled(image, left, top, width, height, size)
    return _centre(image, size, 1.0)


def _scaled(image: Image.Image, left: int, top: int, width: int, height: int, size: int) -> Array:
    cropped = image.crop((left, top, left + width, top + height))
    return np.asarray(cropped.resize((size, size), Image.Resampling.BILINEAR))
