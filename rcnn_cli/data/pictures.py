"""Picture files as 8-bit RGB."""

import hashlib
import os
import struct
import warnings
from pathlib import Path

import numpy as np
from msgspec import Struct
from PIL import ExifTags, Image, UnidentifiedImageError

MAX_PIXELS = 178_000_000  # just under Pillow's own limit
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".avif", ".ppm", ".pgm", ".jp2"}
# Pillow knows more, but opens some of them by running another program.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "PPM", "JPEG2000")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")  # of damaged tags


class PictureError(Exception):
    """A picture cannot be read. The message is the reason."""


class PictureTooLarge(PictureError):
    def __str__(self) -> str:
        return f"it has over {MAX_PIXELS:,} pixels"


class Picture(Struct, frozen=True):
    image: Image.Image  # RGB, and possibly smaller than `size`
    size: tuple[int, int]
    orientation: int  # the EXIF tag, whether or not it was applied
    is_deep: bool  # the file has 16 bits a pixel

    def digest(self) -> int:
        return int.from_bytes(hashlib.sha1(self.image.tobytes(), usedforsecurity=False).digest()[:8])


def is_quarter_turn(orientation: int) -> bool:
    return orientation >= 5


def read_picture(path: str | bytes | Path, upright: bool = True, least_side: int | None = None) -> Picture:
    """Decode a file. A JPEG is decoded at a half, quarter or eighth of its size if that leaves `least_side` a side."""
    try:
        with Image.open(os.fsdecode(path), formats=_FORMATS) as image:
            return as_picture(image, upright, least_side)
    except Image.DecompressionBombError as error:
        raise PictureTooLarge from error
    except UnidentifiedImageError as error:
        raise PictureError("it is not a picture of a known format") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise PictureError(getattr(error, "strerror", None) or str(error)) from error


def _orientation(image: Image.Image) -> int:
    """A viewer shows a picture whose tags are damaged as it is stored."""
    try:
        tag = image.getexif().get(ExifTags.Base.Orientation)
    except (struct.error, SyntaxError, ValueError, OSError):
        return 1
    return int(tag) if tag in _TURNS else 1


def as_picture(image: Image.Image, upright: bool = True, least_side: int | None = None) -> Picture:
    if image.width * image.height > MAX_PIXELS:
        raise PictureTooLarge
    if image.mode == "F":
        raise PictureError("its pixels are floating-point numbers, whose range is unknown")
    size = image.size
    if least_side:
        image.draft(None, (least_side, least_side))
    image.load()
    orientation, is_deep = _orientation(image), image.mode.startswith("I")
    if is_deep:  # Pillow's conversion would clip at 255
        image = Image.fromarray((np.asarray(image, np.float32) / 257).round().clip(0, 255).astype(np.uint8))
    if image.mode != "RGB":
        image = (image.convert("RGBA") if image.has_transparency_data else image).convert("RGB")
    if upright and orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
        size = (size[1], size[0]) if is_quarter_turn(orientation) else size
    return Picture(image, size, orientation, is_deep)
