"""From a sample's bytes to an upright RGB image."""

import io
import os
import warnings
from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from conformance._core.errors import CannotJudge
from conformance._core.text import one_line
from conformance._io.data.catalogue import Sample

MAX_PIXELS = 2**26
# Pillow's other plug-ins include one that runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif")
_SUFFIXES += (".tiff", ".webp", ".heic", ".heif", ".avif", ".jp2")  # type: ignore[assignment]

# Damaged metadata is harmless, and a large image meets our own limit.
warnings.filterwarnings("ignore", module=r"PIL\.")


def is_named_as_image(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES)


def is_image(path: str) -> bool:
    """Judged by name first, so that a damaged image is reported, and then by content."""
    if is_named_as_image(path):
        return True
    with suppress(Exception):
        if os.path.isfile(path):
            Image.open(path, formats=_FORMATS).close()
            return True
    return False


def decode(sample: Sample) -> Image.Image:
    if sample.shape:
        pixels = np.frombuffer(sample.content, np.uint8).reshape(sample.shape)
        return Image.fromarray(np.resize(pixels, (3, *sample.shape[1:])).transpose(1, 2, 0))
    try:
        image: Image.Image = Image.open(io.BytesIO(sample.content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"it is over the limit of {MAX_PIXELS // 2**20} megapixels")
        image.load()
        with suppress(Exception):
            image = ImageOps.exif_transpose(image) or image
        return _rgb(image)
    except UnidentifiedImageError:
        reason = f"it is none of {', '.join(_FORMATS)}" if sample.content else "it is empty"
    # Each of Pillow's decoders has errors of its own.
    except Exception as error:
        reason = str(error)
    place = one_line(sample.place)
    raise CannotJudge(f"{place}: the image is unreadable: {reason}. Replace or remove it.")


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, whose range is unknown")
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey to white.
        image = Image.fromarray((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    return image.convert("RGB")
