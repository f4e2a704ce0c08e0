"""An annotation's `segmentation`, as polygons or run lengths, and what training and scoring need of it."""

import math
import re
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from hotcoco import mask as rle_ops
from PIL import Image

from rcnn_cli.data.dataset import Array

MASK_SIDE = 112  # every mask is cropped to its bounding box and resized to this before it goes to the device
_FINE = 2  # polygons are rasterised at this multiple of the size and averaged down, for sub-pixel edges
UNREADABLE = (ValueError, TypeError, OverflowError, RecursionError)  # what a malformed mask raises


class Rle(msgspec.Struct):
    size: tuple[int, int]  # height, width
    counts: str | list[int]


Polygons = list[list[float]]
_USUAL = msgspec.json.Decoder(Polygons | Rle | None, strict=False)
_PYTHON_BYTES = re.compile(r"b(['\"])(.*)\1")


def parse_mask(written: Array | bytes) -> Polygons | Rle:
    """Parse a `segmentation` from JSON. Return an empty list for no mask, and raise ValueError if it is ambiguous.

    Polygons of under three points are dropped.
    """
    content = bytes(written) or b"null"
    try:
        found = _USUAL.decode(content)
    except msgspec.ValidationError:
        found = _parse_nonstandard(msgspec.json.decode(content))
    if isinstance(found, Rle):
        return _plain_counts(found)
    if found and all(len(part) == 2 for part in found):  # one polygon, point by point
        found = [[number for point in found for number in point]]
    return [part[: len(part) // 2 * 2] for part in found or [] if len(part) >= 6]


def _parse_nonstandard(written: Any) -> Polygons | Rle:
    """Parse the non-standard forms in which tools write a `segmentation`."""
    match written:
        case str():  # JSON within JSON, as from a spreadsheet
            return parse_mask(written.strip().encode())
        case [{"counts": _}, *_]:
            parts = [_plain_counts(part) for part in msgspec.convert(written, list[Rle], strict=False)]
            if len({part.size for part in parts}) > 1:
                raise ValueError("its parts differ in size")
            whole = rle_ops.merge([as_rle(part, *part.size[::-1]) for part in parts])
            return Rle(parts[0].size, whole["counts"].decode())
        case [[*_], *_]:
            return [_coordinates(part) for part in written]
        case [*_]:  # no list around a single polygon
            return [_coordinates(written)]
    raise ValueError("it is neither polygons nor run lengths")


def _coordinates(polygon: Any) -> list[float]:
    """Return a polygon as a flat x, y, x, y, ..., from that form or from points as `[x, y]` or `{"x": x, "y": y}`."""
    match polygon:
        case {"x": x, "y": y}:
            return _coordinates([x, y])
        case [list() | dict(), *_]:
            return [number for point in polygon for number in _coordinates(point)]
    return msgspec.convert(polygon, list[float], strict=False)


def _plain_counts(rle: Rle) -> Rle:
    """Repair RLE `counts` that a script wrote as the `repr` of pycocotools' bytes, or as a string of numbers.

    Compressed counts contain no quotes, spaces or commas, so they cannot be mistaken for either.
    """
    if isinstance(rle.counts, str):
        if quoted := _PYTHON_BYTES.fullmatch(rle.counts):
            return Rle(rle.size, quoted[2].replace("\\\\", "\\"))
        if " " in rle.counts or "," in rle.counts:
            return Rle(rle.size, [int(count) for count in re.findall(r"-?\d+", rle.counts)])
    return rle


def extent_xywh(mask: Polygons | Rle) -> list[float]:
    """The smallest box around a mask."""
    if isinstance(mask, Rle):
        return [float(number) for number in rle_ops.toBbox(as_rle(mask, *mask.size[::-1]))]
    xs, ys = ([number for part in mask for number in part[axis::2]] for axis in (0, 1))
    left, top = min(xs), min(ys)
    return [left, top, max(xs) - left, max(ys) - top]


def fits(mask: Polygons | Rle, frame: list[int]) -> bool:
    """Return True if `mask` can be rasterised on an image whose width and height are `frame`."""
    if not isinstance(mask, Rle):
        # Drawing takes time in proportion to an outline's length, so points far off the image are refused.
        return bool(mask) and all(
            len(part) >= 6 and math.hypot(*part) < 10 * max(frame) * len(part) ** 0.5 for part in mask
        )
    try:
        return list(mask.size) == frame[::-1] and bool(rle_ops.area(as_rle(mask, *frame)) <= math.prod(frame))
    except UNREADABLE:
        return False


def as_rle(mask: Polygons | Rle, width: int, height: int) -> dict[str, Any]:
    """Convert `mask` to pycocotools' compressed RLE dictionary."""
    rle: dict[str, Any]
    if not isinstance(mask, Rle):
        rle = rle_ops.merge(rle_ops.frPyObjects(mask, height, width))
    elif isinstance(mask.counts, str):
        rle = {"size": [height, width], "counts": mask.counts.encode()}
    else:
        rle = rle_ops.frPyObjects([{"size": [height, width], "counts": mask.counts}], height, width)[0]
    return rle


def small_mask(mask: Polygons | Rle) -> tuple[Array, Array]:
    """Crop a mask to its bounding box and resize it to uint8 [MASK_SIDE, MASK_SIDE].

    Return that, and the box as xyxy in the annotation file's coordinates.
    """
    if isinstance(mask, Rle):
        rle = as_rle(mask, *mask.size[::-1])
        left, top, width, height = (int(number) for number in rle_ops.toBbox(rle))
        low, sides = np.array([left, top], float), np.array([width, height], float)
        drawn = rle_ops.decode(rle)[top : top + height, left : left + width]
    else:
        parts = [np.reshape(part, (-1, 2)) for part in mask]
        points = np.concatenate(parts)
        low = points.min(0)
        sides = np.ptp(points, axis=0).clip(min=1e-3)
        side = MASK_SIDE * _FINE
        drawn = rle_ops.decode(as_rle([((part - low) / sides * side).ravel().tolist() for part in parts], side, side))
    shrunk = Image.fromarray(drawn * np.uint8(255)).resize((MASK_SIDE, MASK_SIDE), Image.Resampling.BOX)
    return np.asarray(shrunk), np.concatenate([low, low + sides])


def small_masks(masks: Sequence[Polygons | Rle]) -> tuple[Array, Array]:
    """`small_mask` of each, as [N, MASK_SIDE, MASK_SIDE] and [N, 4]. An empty one gets an extent with no area."""
    small, extents = np.zeros((len(masks), MASK_SIDE, MASK_SIDE), np.uint8), np.zeros((len(masks), 4))
    for row, mask in enumerate(masks):
        if mask:
            small[row], extents[row] = small_mask(mask)
    return small, extents
