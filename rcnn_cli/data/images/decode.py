"""Image files as 8-bit RGB."""

import hashlib
import os
import re
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from rcnn_cli.data.dataset import Array
from rcnn_cli.data.images.bit_depth import PixelRange, extent_of, fits_sixteen_bits, range_for, to_eight_bits

AnyPath = str | bytes | Path
MAX_PIXELS = 178_000_000  # just under Pillow's own limit
HUGE = 40_000_000  # pixels, from which pictures are decoded one at a time for drawing
JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")  # these have 8 bits and one page, so need not be opened to learn that
SUFFIXES = {*JPEG_SUFFIXES, ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".avif", ".ppm", ".pgm", ".jp2"}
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

_UNDOING = {6: 8, 8: 6}  # the inverse of each EXIF orientation; the others are their own inverses
_DEEP_MODES = ("I", "F")
# Pillow keeps only the high byte of 16-bit colour. Told that the bytes are in the other order, it keeps the low one.
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class ImageError(Exception):
    """An image cannot be read. The message is the reason."""


class ImageTooLarge(ImageError):
    def __str__(self) -> str:
        return f"it has over {MAX_PIXELS:,} pixels"


class DecodedImage(Struct, frozen=True):
    image: Image.Image  # RGB, and possibly smaller than `size`
    size: tuple[int, int]
    orientation: int  # the EXIF tag, whether or not it was applied
    levels: Array | None = None  # [H, W, 1 or 3] as in the file, if that has more than 8 bits

    @property
    def is_deep(self) -> bool:
        return self.levels is not None

    def digest(self) -> int:
        """Return a checksum of the pixels that does not depend on `PIXEL_RANGE`.

        Runs store it, so the formula must never change.
        """
        image: Image.Image | Array = self.image
        if (levels := self.levels) is not None:
            image = as_image(to_eight_bits(levels, ())) if fits_sixteen_bits(levels) else levels
        return int.from_bytes(hashlib.sha1(image.tobytes(), usedforsecurity=False).digest()[:8])


def is_quarter_turn(orientation: int) -> bool:
    return orientation >= 5


def read_image(
    path: AnyPath, upright: bool = True, least_side: int | None = None, pixel_range: PixelRange | None = None
) -> DecodedImage:
    """Decode a file's first page, with its EXIF orientation applied if `upright`.

    A JPEG is decoded at a half, quarter or eighth of its size if each side stays at least `least_side`. For input to a
    network, pass the model's `pixel_range`. Without one, an image of more than 8 bits is stretched over its own range
    of values, which suits only display.
    """
    with closing(read_pages(path, [0], upright, least_side, pixel_range)) as pages:
        return next(pages)


def read_pages(
    path: AnyPath,
    pages: Iterable[int],
    upright: bool = True,
    least_side: int | None = None,
    pixel_range: PixelRange | None = None,
) -> Generator[DecodedImage, None, None]:
    """As `read_image`, for each of `pages` in turn."""
    with ExitStack() as files:
        image = files.enter_context(_opened(path))
        second = None  # the same file, for the low bytes of 16-bit colour
        for page in pages:
            image.seek(page)
            if not _has_deep_colour(image):
                decoded = as_decoded(image, upright, least_side, pixel_range)
                is_reused = decoded.image is image and getattr(
                    image, "is_animated", False
                )  # the next page overwrites it
                yield replace(decoded, image=image.copy()) if is_reused else decoded
                continue
            second = second or files.enter_context(_opened(path))
            second.seek(page)
            second.tile = [tile._replace(args=_in_other_byte_order(tile.args)) for tile in second.tile]
            high, low = as_decoded(image, upright), as_decoded(second, upright)
            levels = np.asarray(high.image, np.uint16) << 8 | np.asarray(low.image)
            yield deep_image(levels, pixel_range, high.orientation)


def page_numbers(path: AnyPath) -> Iterator[int]:
    """Yield the numbers of the pages or frames that are real images, skipping TIFF overviews and photos' depth maps.

    The first damaged page is yielded last, so that the caller gets the error when it reads that page.
    """
    yield (page := 0)
    try:
        with _opened(path) as image, suppress(EOFError):
            while image.format != "MPO" and getattr(image, "is_animated", False):
                image.seek(page := page + 1)
                if not _is_overview(image):
                    yield page
    except ImageError:
        yield from [page] if page else []


def has_pages(path: AnyPath) -> bool:
    """Return True if the file has pages or frames beyond the first, which is all that `read_image` reads."""
    return any(page_numbers(path))


def read_levels(path: AnyPath) -> Array | None:
    """Return the raw pixel values of an image of more than 8 bits. For any other, return None without decoding it."""
    with _opened(path) as image:
        is_deep = image.mode.startswith(_DEEP_MODES) or _has_deep_colour(image)
    return read_image(path).levels if is_deep else None


@contextmanager
def _opened(path: AnyPath) -> Iterator[ImageFile.ImageFile]:
    # Given a path and not an open file, Pillow before 13 memory-maps an uncompressed TIFF, and garbles a rotated one.
    with decoding(), Path(os.fsdecode(path)).open("rb") as file, Image.open(file, formats=_FORMATS) as image:
        yield image


def _is_overview(image: Image.Image) -> bool:
    """Whether a TIFF's page is a smaller copy of another, or its transparency mask."""
    is_tiff = isinstance(image, TiffImagePlugin.TiffImageFile)
    return is_tiff and bool(image.getexif().get(ExifTags.Base.NewSubfileType, 0) & 0b101)


def _has_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Return True if `image` has 16-bit colour. This works only before the image is loaded.

    It reads the first tile's decoder arguments, which are Pillow's raw mode or a tuple that starts with it.
    """
    arguments = image.tile[0].args if image.tile else None
    return bool(_DEEP_COLOUR.fullmatch(str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)))


def _in_other_byte_order(arguments: Any) -> Any:
    if isinstance(arguments, tuple):
        return (_in_other_byte_order(arguments[0]), *arguments[1:])
    return arguments[:-1] + _OTHER_ORDER[arguments[-1]]


@contextmanager
def decoding() -> Iterator[None]:
    """Turn any error from Pillow into an `ImageError`. Its decoders share no exception type for a damaged file."""
    try:
        yield
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise ImageTooLarge from error
    except UnidentifiedImageError as error:
        raise ImageError("it is not a picture of a known format") from error
    except Exception as error:
        raise ImageError(getattr(error, "strerror", None) or str(error) or "it is damaged") from error


def _orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 (no rotation) if the tags are damaged, as image viewers do."""
    try:
        tag = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:
        return 1
    return int(tag) if tag in _TURNS else 1


def as_decoded(
    image: Image.Image, upright: bool = True, least_side: int | None = None, pixel_range: PixelRange | None = None
) -> DecodedImage:
    if image.width * image.height > MAX_PIXELS:
        raise ImageTooLarge
    size = image.size
    if least_side:
        image.draft(None, (least_side, least_side))
    if image.format == "TIFF":  # Pillow applies a TIFF's orientation as it loads, and then drops the tag
        orientation = _orientation(image)
        image.load()
        size = image.size
        turn = 1 if upright else _UNDOING.get(orientation, orientation)
    else:
        image.load()
        orientation = _orientation(image)
        turn = orientation if upright else 1
    if turn in _TURNS:
        image = image.transpose(_TURNS[turn])
    if image.mode.startswith(_DEEP_MODES):
        return deep_image(np.asarray(image)[..., None], pixel_range, orientation)
    return DecodedImage(_as_rgb(image), (size[1], size[0]) if is_quarter_turn(turn) else size, orientation)


def deep_image(levels: Array, pixel_range: PixelRange | None, orientation: int = 1) -> DecodedImage:
    """Convert raw values [H, W, 1 or 3] of more than 8 bits to an image. Pillow's conversion would clip them at 255."""
    if pixel_range is None:
        pixel_range = range_for([extent_of(levels)])
    if not pixel_range and not fits_sixteen_bits(levels):
        raise ImageError(
            "its pixels are not whole numbers from 0 to 65535, so their range is unknown. PIXEL_RANGE can give it"
        )
    image = as_image(to_eight_bits(levels, pixel_range))
    return DecodedImage(image, image.size, orientation, levels)


def as_image(pixels: Array) -> Image.Image:
    """Convert uint8 [H, W, 1 or 3] to a Pillow RGB image."""
    return _as_rgb(Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "RGB":
        return image
    return (image.convert("RGBA") if image.has_transparency_data else image).convert("RGB")
