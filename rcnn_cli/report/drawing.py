"""Boxes, masks and labels drawn on images."""

import colorsys
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rcnn_cli.data.dataset import Array
from rcnn_cli.files.atomic import atomic_write

Colour = tuple[int, int, int]
WHITE = (255, 255, 255)
GREEN = (40, 220, 110)
RED = (255, 70, 70)
BLUE = (80, 170, 255)
_PAPER = (28, 30, 34)
_TEXT_SIZE = 13
_GAP = 6


def class_colour(label: int) -> Colour:
    """Return a label's colour. Hues advance by the golden ratio, which keeps neighbouring labels far apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.12 + label * 0.618034) % 1, 0.7, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


class Labelled(NamedTuple):
    box: Sequence[float]
    label: int
    name: str
    score: float | None = None
    colour: Colour | None = None  # if not its class's


def place_labels(
    boxes: Array, lengths: Sequence[float], height: float, frame: Sequence[float]
) -> list[tuple[float, float] | None]:
    """Return the top left corner of the label of each of `boxes` [N, 4], or None where it would cover an earlier one.

    A label goes above its box if there is room, or else below it or just inside.
    """
    taken = np.zeros((0, 4))
    places: list[tuple[float, float] | None] = []
    for (left, top, _, bottom), length in zip(boxes.tolist(), lengths):
        x = max(0, min(left, frame[0] - length))
        tops = (max(0, min(y, frame[1] - height)) for y in (top - height, bottom, top))
        tries = (np.array([x, y, x + length, y + height]) for y in tops)
        free = next((it for it in tries if not ((taken[:, :2] < it[2:]) & (it[:2] < taken[:, 2:])).all(1).any()), None)
        places.append(None if free is None else (x, float(free[1])))
        taken = taken if free is None else np.vstack([taken, free])
    return places


class Drawing:
    """A copy of an image to draw on, resized so that its longer side is between `least` and `most` pixels.

    Boxes are given in the coordinates of an image of size `frame`, which defaults to the size of `image`.
    """

    def __init__(
        self, image: Image.Image, frame: Sequence[float] | None = None, least: int = 640, most: int = 1600
    ) -> None:
        width, height = frame or image.size
        self.zoom = min(max(width, height, least), most) / max(width, height)
        size = max(1, round(width * self.zoom)), max(1, round(height * self.zoom))
        self.image = image.resize(size, Image.Resampling.BILINEAR)
        self.pen = ImageDraw.Draw(self.image, "RGBA")

    def boxes(self, boxes: Iterable[Sequence[float]], colour: Colour, width: int = 1, opacity: int = 255) -> None:
        for x1, y1, x2, y2 in (np.multiply(box, self.zoom).clip(-1e5, 1e5).tolist() for box in boxes):
            self.pen.rectangle((x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)), outline=(*colour, opacity), width=width)

    def labelled_boxes(self, boxes: Sequence[Labelled]) -> None:
        """Draw `boxes`, of which the first matter most. In a crowd, a name with no room of its own is left out."""
        texts = [
            legible(each.name, f"class {each.label}") + ("" if each.score is None else f" {each.score:.2f}")
            for each in boxes
        ]
        lengths = [(_font(text) or _usual_font()).getlength(text) + 6 for text in texts]
        corners = np.reshape([each.box for each in boxes], (-1, 4)) * self.zoom
        places = place_labels(corners, lengths, _TEXT_SIZE + 4, self.image.size)
        for each in reversed(boxes):
            self.boxes([each.box], each.colour or class_colour(each.label), width=2)
        for each, text, place in zip(boxes, texts, places):
            if place:
                self.text(*place, text, each.colour or class_colour(each.label))

    def skeleton(self, points: Array, shown: Array, lines: Iterable[tuple[int, int]]) -> None:
        """Draw one object's keypoints [J, 2], each in a colour of its own, and the `lines` between them."""
        places = (points * self.zoom).clip(-1e5, 1e5).tolist()
        for start, end in lines:
            if shown[start] and shown[end]:
                self.pen.line([*places[start], *places[end]], fill=(*WHITE, 200), width=2)
        for number in np.flatnonzero(shown).tolist():
            self.pen.circle(places[number], 3.5, fill=class_colour(number), outline=(0, 0, 0))

    def text(self, x: float, y: float, text: str, ground: Colour = WHITE) -> None:
        font = _font(text) or _usual_font()
        length = font.getlength(text) + 6
        x = max(0, min(x, self.image.width - length))
        y = min(max(0, y), self.image.height)
        self.pen.rectangle((x, y, x + length, y + _TEXT_SIZE + 3), fill=(*ground, 215))
        self.pen.text((x + 3, y), text, fill=(0, 0, 0), font=font)

    def mask(self, mask: Array, colour: Colour, box: Sequence[float]) -> None:
        """Tint where `mask`, which covers `box`, is true."""
        x1, y1, x2, y2 = (round(side * self.zoom) for side in box)
        stencil = Image.fromarray(mask.astype(np.uint8) * 110).resize(
            (max(1, x2 - x1), max(1, y2 - y1)), Image.Resampling.NEAREST
        )
        self.image.paste(colour, (x1, y1, x1 + stencil.width, y1 + stencil.height), stencil)


def legible(name: str, otherwise: str) -> str:
    """Return `name` shortened to one line, or `otherwise` if no installed font has all of its characters."""
    line = "".join(letter if letter.isprintable() else " " for letter in name)
    line = line if len(line) <= 40 else line[:37] + "..."
    return line if _font(line) else otherwise


@cache
def _usual_font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(_TEXT_SIZE)


def _font(text: str) -> ImageFont.FreeTypeFont | ImageFont.ImageFont | None:
    return _usual_font() if text.isascii() else _font_with(frozenset(letter for letter in text if not letter.isascii()))


@cache
def _font_with(letters: frozenset[str]) -> ImageFont.FreeTypeFont | None:
    from matplotlib import font_manager

    for file in _font_files():
        with suppress(OSError, RuntimeError):
            if all(font_manager.get_font(file).get_char_index(ord(letter)) for letter in letters | {"a"}):
                return ImageFont.truetype(file, _TEXT_SIZE)
    return None


def _font_files() -> Iterator[str]:
    """Yield font files, the likeliest first. The system is searched only after matplotlib's cached list runs out."""
    from matplotlib import font_manager  # which knows the system's fonts, and brings one with Greek and Cyrillic

    upright = [
        font for font in font_manager.fontManager.ttflist if font.style == "normal" and "Last Resort" not in font.name
    ]
    upright.sort(key=lambda font: (font.weight != 400, font.name != "DejaVu Sans", font.fname))
    yield from (font.fname for font in upright)
    yield from sorted(_system_fonts())  # matplotlib builds its list only once, so it may be out of date


@cache
def _system_fonts() -> list[str]:
    from matplotlib import font_manager

    return [file for file in font_manager.findSystemFonts() if "lastresort" not in file.lower()]


def sheet(images: Sequence[Image.Image]) -> Image.Image:
    """Lay `images` out in a grid that is about square."""
    columns = math.ceil(math.sqrt(len(images)))
    width, height = (max(image.size[axis] for image in images) + _GAP for axis in (0, 1))
    page = Image.new("RGB", (columns * width + _GAP, math.ceil(len(images) / columns) * height + _GAP), _PAPER)
    for place, image in enumerate(images):
        page.paste(image, (place % columns * width + _GAP, place // columns * height + _GAP))
    return page


def save_image(path: Path, image: Image.Image) -> Path:
    with atomic_write(path) as partial:
        image.save(partial, quality=88, compress_level=3)
    return path
