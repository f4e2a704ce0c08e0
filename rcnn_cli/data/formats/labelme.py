"""LabelMe's json files: the shapes drawn on one image, and perhaps the image itself."""

import base64
import hashlib
import io
import math
from collections import defaultdict
from pathlib import Path

import msgspec
import numpy as np
from hotcoco import mask as rle_ops
from PIL import Image

from rcnn_cli.data.formats.coco import normalised_id
from rcnn_cli.data.formats.per_image import Shape, Sheet, polygon_area
from rcnn_cli.data.images.decode import MAX_PIXELS, ImageError, decoding
from rcnn_cli.data.segmentation import Rle, as_rle, extent_xywh
from rcnn_cli.files.atomic import write_bytes
from rcnn_cli.files.paths import cache_folder
from rcnn_cli.files.read import read_json
from rcnn_cli.messages import InputError

FORM = "A shape needs a `label` and `points`: two for a rectangle, a circle or a mask, and three or more for a polygon."
_KIND = "a LabelMe file, which is an object with `shapes`"
_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_NOT_CLASSES = ("__ignore__", "_background_")
_CIRCLE_POINTS = 64  # a multiple of 4, so that the polygon touches each side of the circle's box


class _Drawn(msgspec.Struct):
    label: str | int | None = None
    points: list[tuple[float, float]] = []
    shape_type: str | None = None  # early versions had only polygons
    group_id: int | str | None = None
    mask: str | None = None  # a PNG of the box that `points` span


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Drawn]
    image_path: str | None = None
    image_width: float | None = None
    image_height: float | None = None


class _Embedded(msgspec.Struct, rename="camel"):
    image_data: str | None = None


def read_labelme(path: Path, malformed: list[str], skipped: list[str]) -> Sheet:
    """Read one image's file. Shapes that cannot be read go into `malformed`, and those of no object into `skipped`."""
    file = read_json(path, _File, _KIND)
    size = file.image_width or 0, file.image_height or 0
    groups = defaultdict[object, list[tuple[str, _Drawn]]](list)
    for number, drawn in enumerate(file.shapes, 1):
        id, drawn.label = f"{path.name}:{number}", "" if drawn.label is None else str(drawn.label).strip()
        if drawn.shape_type in _WITHOUT_AREA or drawn.label in _NOT_CLASSES:
            skipped.append(f"{id} {drawn.label if drawn.label in _NOT_CLASSES else drawn.shape_type}")
        else:
            group = "" if drawn.group_id is None else normalised_id(drawn.group_id)
            groups[id if group == "" else (drawn.label, group)].append((id, drawn))
    shapes = []
    for (id, first), *rest in groups.values():
        try:
            shapes.append(_object(id, [first, *(drawn for _, drawn in rest)], size))
        except (ValueError, ImageError) as error:
            malformed.append(f"{id} {error}")
    return Sheet(file.image_path or "", shapes, size)


def _object(id: str, group: list[_Drawn], size: tuple[float, float]) -> Shape:
    """Join the shapes of one object. Rectangles alone are a box, and give no mask."""
    if not group[0].label:
        raise ValueError("has no label")
    outlines = [_outline(drawn) for drawn in group]
    left, top, width, height = extent_xywh(outlines)
    shape = Shape(id, str(group[0].label), (left, top, width, height))
    if any(drawn.mask for drawn in group):
        if min(size) >= 1 and math.prod(size) <= MAX_PIXELS:
            shape.mask, shape.area = _painted(group, outlines, int(size[0]), int(size[1]))
    elif any(drawn.shape_type not in ("rectangle", "mask") for drawn in group):
        shape.mask, shape.area = outlines, sum(map(polygon_area, outlines)) or None
    return shape


def _outline(drawn: _Drawn) -> list[float]:
    """Return a shape as a flat polygon. For a mask, that is its box."""
    kind, points = drawn.shape_type or "polygon", drawn.points
    flat = [number for point in points for number in point]
    if not all(abs(number) < 1e7 for number in flat):
        raise ValueError("has a point that is not a place in a picture")
    if kind == "circle" and len(points) == 2:  # the centre, and a point on the rim
        angles = np.linspace(0, 2 * np.pi, _CIRCLE_POINTS, endpoint=False)
        rim = points[0] + math.dist(*points) * np.column_stack([np.cos(angles), np.sin(angles)])
        return list(rim.ravel().tolist())
    if kind in ("rectangle", "mask") and len(points) in (2, 4):  # X-AnyLabeling writes all four corners
        left, top, width, height = extent_xywh([flat])
        right, bottom = left + width + (kind == "mask"), top + height + (kind == "mask")  # it includes its last pixel
        return [left, top, right, top, right, bottom, left, bottom]
    if kind in ("polygon", "oriented_rectangle", "rotation") and len(points) >= 3:
        return flat
    raise ValueError(f"is a {kind} with {len(points)} points")


def _painted(group: list[_Drawn], outlines: list[list[float]], width: int, height: int) -> tuple[Rle, float]:
    """Return the run lengths and the area of an object that has a mask among its shapes."""
    canvas = Image.new("L", (width, height))
    for drawn, outline in zip(group, outlines):
        if drawn.mask:
            with decoding(), Image.open(io.BytesIO(base64.b64decode(drawn.mask)), formats=["PNG"]) as patch:
                canvas.paste(255, (round(outline[0]), round(outline[1])), patch.convert("L").point([0] + [255] * 255))
    pixels = np.asarray(canvas) > 0
    if polygons := [outline for drawn, outline in zip(group, outlines) if not drawn.mask]:
        pixels |= rle_ops.decode(as_rle(polygons, width, height)) > 0
    counts = rle_ops.encode(np.asfortranarray(pixels, np.uint8))["counts"]
    return Rle((height, width), counts.decode()), float(pixels.sum())


def embedded_folder() -> Path:
    return cache_folder().absolute() / "embedded"


def embedded_picture(path: Path) -> str:
    """Put the picture that a file holds in `imageData` into the cache. Return its path, or empty text for none."""
    if not (text := read_json(path, _Embedded, _KIND).image_data):
        return ""
    try:
        content = base64.b64decode(text.rpartition(",")[2])  # it may be a data: URL
    except ValueError as error:
        raise InputError(f"{path}: its picture is missing, and its `imageData` is not base64.") from error
    suffix = ".jpg" if content.startswith(b"\xff\xd8") else ".png" if content.startswith(b"\x89PNG") else ""
    picture = embedded_folder() / (hashlib.sha256(content).hexdigest()[:32] + suffix)
    if not picture.exists():
        write_bytes(picture, content)
    return str(picture)
