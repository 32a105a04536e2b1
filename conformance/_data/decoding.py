"""From a sample's bytes to an upright RGB picture."""

import io
import os
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from conformance._data.catalogue import Sample
from conformance._errors import CannotJudge
from conformance._printable import one_line

MOST_PIXELS = 2**26
# Pillow's other plug-ins include one that runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif")
_SUFFIXES += (".tiff", ".webp", ".heic", ".heif", ".avif", ".jp2")  # type: ignore[assignment]

# Damaged metadata is harmless, and a large picture meets our own limit.
warnings.filterwarnings("ignore", module=r"PIL\.")


def is_named_as_picture(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES)


def is_picture(path: str) -> bool:
    """By its name, so that a damaged one is reported; or else by its content."""
    if is_named_as_picture(path):
        return True
    try:
        if os.path.isfile(path):
            Image.open(path, formats=_FORMATS).close()
            return True
    except Exception:
        pass
    return False


def decode(sample: Sample) -> Image.Image:
    if sample.shape:
        pixels = np.frombuffer(sample.content, np.uint8).reshape(sample.shape)
        return Image.fromarray(np.resize(pixels, (3, *sample.shape[1:])).transpose(1, 2, 0))
    try:
        picture = Image.open(io.BytesIO(sample.content), formats=_FORMATS)
        if picture.width * picture.height > MOST_PIXELS:
            raise ValueError(f"it is over the limit of {MOST_PIXELS // 2**20} megapixels")
        picture.load()
        return _rgb(_upright(picture))
    except UnidentifiedImageError:
        reason = f"it is none of {', '.join(_FORMATS)}" if sample.content else "it is empty"
    # Each of Pillow's decoders has errors of its own.
    except Exception as error:
        reason = str(error)
    place = one_line(sample.place)
    raise CannotJudge(f"{place}: the picture is unreadable: {reason}. Replace or remove it.")


def _upright(picture: Image.Image) -> Image.Image:
    try:
        return ImageOps.exif_transpose(picture) or picture
    except Exception:
        return picture


def _rgb(picture: Image.Image) -> Image.Image:
    if picture.mode == "F":
        raise ValueError("its pixels are floating-point numbers, whose range is unknown")
    if picture.mode.startswith("I"):
        # Pillow would clip 16-bit grey to white.
        picture = Image.fromarray((np.asarray(picture).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    return picture.convert("RGB")
