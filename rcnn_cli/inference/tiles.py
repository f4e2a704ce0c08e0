"""Cutting a large picture into overlapping tiles, and merging their detections so that each object counts once.

An object smaller than the overlap is whole in some tile, and is left to the tile that has it furthest from an edge. A
longer one that crosses a seam is put together from its pieces. One too large for a tile comes from the whole picture.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from hotcoco.primitives import bbox_iou
from PIL import Image

from rcnn_cli.config.schema import Config
from rcnn_cli.data.corners import area, intersection, iou
from rcnn_cli.data.dataset import Array
from rcnn_cli.data.groups import highest, linked, rows_by
from rcnn_cli.structures import ImageDetections, map_tensors

OVERLAP = 0.2  # of a tile's side, at least
_EDGE = 0.01  # of a tile's side: a box that ends this near to a seam may be cut by it
_LARGE = 0.5  # of a tile's side: only longer objects are taken from the whole picture
_SAME_PIECE = 0.5  # the IoU, where two tiles overlap, of two pieces of one object
_WITHIN = 0.8  # a piece with this share of its box in a detection of the whole picture's is a part of that
_AT_ONCE = 256


class Tile(NamedTuple):
    box: Array  # in the picture's pixels
    seams: Array  # on each side, where the next tile starts or the last one ends; infinitely far if there is none


def tiles_of(width: int, height: int, side: int) -> list[Tile]:
    """All are of one size, so that they can share a batch. They are spread evenly, from edge to edge."""

    def along(length: int) -> list[tuple[float, ...]]:
        count = max(1, int(np.ceil((length - OVERLAP * side) / ((1 - OVERLAP) * side) - 1e-9)))
        starts = np.linspace(0, max(0, length - side), count).round()
        ends = starts + min(side, length)
        return list(zip(starts, ends, [-np.inf, *ends[:-1]], [*starts[1:], np.inf]))

    return [
        Tile(np.array([left, top, right, bottom], int), np.array([before_x, before_y, after_x, after_y]))
        for top, bottom, before_y, after_y in along(height)
        for left, right, before_x, after_x in along(width)
    ]


def placed(found: ImageDetections, origin: Sequence[int], factor: float = 1) -> ImageDetections:
    """Bring detections from a part of a picture that starts at `origin`, shrunk by `factor`, into the whole."""
    extras = dict(found.extras)
    if "keypoints" in extras:
        extras["keypoints"] = (extras["keypoints"] * [factor, factor, 1] + [*origin, 0]).astype(np.float32)
    return found._replace(boxes=(found.boxes * factor + [*origin, *origin]).astype(np.float32), extras=extras)


def merged(
    tiles: Sequence[Tile], by_tile: Sequence[ImageDetections], of_whole: ImageDetections, config: Config
) -> ImageDetections:
    """Return the picture's detections, best first. Those that are given are already `placed`."""
    margin = max(2, _EDGE * config.TILE)
    parts = [found.select(_is_own(found.boxes, tile, margin)) for tile, found in zip(tiles, by_tile)]
    parts.append(of_whole.select((of_whole.boxes[:, 2:] - of_whole.boxes[:, :2]).max(1) > _LARGE * config.TILE))
    found = map_tensors(lambda *each: np.concatenate(each) if np.ndim(each[0]) else max(each), *parts)
    sources = np.repeat(np.arange(len(parts)), [len(part.scores) for part in parts])
    of_tiles = [_seams_at(part.boxes, tile, margin) for part, tile in zip(parts, tiles)]
    seams = np.concatenate([*of_tiles, np.full((len(parts[-1].scores), 4), np.nan)])
    order = np.argsort(-found.scores, kind="stable")
    found, sources, seams = found.select(order), sources[order], seams[order]
    is_cut = np.isfinite(seams).any(1)
    kinds = found.labels * (not config.TEST.CLASS_AGNOSTIC_NMS)

    groups = _objects_of_pieces(found, kinds, sources, is_cut, np.array([tile.box for tile in tiles]))
    is_first = groups == np.arange(len(groups))
    for rows in filter(lambda rows: len(rows) > 1, rows_by(groups, len(groups))):
        _join(found, rows)
        is_cut[rows[0]] = (np.abs(seams[rows] - found.boxes[rows[0]]) <= margin).any()  # a piece is still missing
    found, kinds, sources, is_cut = found.select(is_first), kinds[is_first], sources[is_first], is_cut[is_first]
    return found.select(_survivors(found, kinds, sources, is_cut, len(tiles), config.TEST.NMS))


def _is_own(boxes: Array, tile: Tile, margin: float) -> Array:
    """False for a box that a neighbour has further from its edge. A close call is left to both, and then to NMS."""
    room_here = np.hstack([boxes[:, :2] - tile.box[:2], tile.box[2:] - boxes[:, 2:]])
    room_there = np.hstack([tile.seams[:2] - boxes[:, 2:], boxes[:, :2] - tile.seams[2:]])
    return np.asarray((room_there <= room_here + margin).all(1))


def _seams_at(boxes: Array, tile: Tile, margin: float) -> Array:
    """For each side of each box, the tile's edge that cuts it off, or NaN."""
    return np.where((np.abs(boxes - tile.box) <= margin) & np.isfinite(tile.seams), tile.box, np.nan)


def _touching(boxes: Array, kinds: Array, sources: Array) -> tuple[Array, Array]:
    """Return the pairs of overlapping boxes of one kind and of two sources, each with the earlier row first."""
    order = np.argsort(boxes[:, 0], kind="stable")
    lefts, xywh = boxes[order, 0], np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    pairs = [np.zeros((2, 0), int)]
    for start in range(0, len(order), _AT_ONCE):  # a sweep from left to right
        some = order[start : start + _AT_ONCE]
        near = order[start : np.searchsorted(lefts, boxes[some, 2].max(), "right")]
        rows, columns = np.nonzero(np.triu(bbox_iou(xywh[some], xywh[near], np.zeros(len(near), bool)), 1))
        pairs.append(np.sort([some[rows], near[columns]], 0))
    first, second = np.hstack(pairs)
    wanted = (kinds[first] == kinds[second]) & (sources[first] != sources[second])
    return first[wanted], second[wanted]


def _objects_of_pieces(found: ImageDetections, kinds: Array, sources: Array, is_cut: Array, tiles: Array) -> Array:
    """Return the row of the best piece of each detection's object. Two pieces join if each is the other's best fit."""
    first, second = _touching(found.boxes, kinds, sources)
    wanted = (is_cut[first] | is_cut[second]) & (np.maximum(sources[first], sources[second]) < len(tiles))
    first, second = first[wanted], second[wanted]
    both = intersection(tiles[sources[first]], tiles[sources[second]])
    ious = iou(intersection(found.boxes[first], both), intersection(found.boxes[second], both))
    joins = (ious > _SAME_PIECE) & (found.scores[second] > found.scores[first] / 4)
    fits = np.tile(joins * ious * found.scores[first] * found.scores[second], 2)
    rivals = np.unique([np.r_[first, second], sources[np.r_[second, first]]], axis=1, return_inverse=True)[1]
    joins &= (fits == highest(fits, rivals, len(fits), rivals)[0][rivals]).reshape(2, -1).all(0)
    return linked(np.arange(len(sources)), first[joins], second[joins])


def _join(found: ImageDetections, rows: Array) -> None:
    """Make the first of `rows` the whole object: the box around all, their masks together, and their surest points."""
    boxes, extras = found.boxes[rows], found.extras
    found.boxes[rows[0]] = whole = np.append(boxes[:, :2].min(0), boxes[:, 2:].max(0))
    if "keypoints" in extras:
        points = extras["keypoints"][rows]
        extras["keypoints"][rows[0]] = points[points[..., 2].argmax(0), np.arange(points.shape[1])]
    if "masks" in extras:
        extras["masks"][rows[0]] = reframed(extras["masks"][rows], boxes, whole).max(0)


def reframed(masks: Array, boxes: Array, new_boxes: Array) -> Array:
    """Return `masks` [N, M, M], which are drawn over `boxes`, as they would be drawn over `new_boxes`."""
    side = masks.shape[-1]
    windows = (new_boxes - np.tile(boxes[:, :2], 2)) / np.tile(boxes[:, 2:] - boxes[:, :2], 2).clip(min=1e-3) * side
    drawn = [
        Image.fromarray(mask).transform((side, side), Image.Transform.EXTENT, window, Image.Resampling.BILINEAR)
        for mask, window in zip(masks, windows.tolist())
    ]
    return np.array([np.asarray(each) for each in drawn], masks.dtype).reshape(masks.shape)


def _survivors(found: ImageDetections, kinds: Array, sources: Array, is_cut: Array, whole: int, limit: float) -> Array:
    """NMS between the sources, each of which has had its own. A piece also gives way to the whole picture's object."""
    (boxes, scores), kept = (found.boxes, found.scores), np.ones(len(sources), bool)
    first, second = _touching(boxes, kinds, sources)
    for part, outer in ((first, second), (second, first)):
        is_within = area(intersection(boxes[part], boxes[outer])) > _WITHIN * area(boxes[part])
        is_piece = is_cut[part] & (sources[outer] == whole) & is_within
        kept[part[is_piece & (scores[outer] > scores[part] / 2)]] = False
    is_same = iou(boxes[first], boxes[second]) > limit
    for better, worse in sorted(zip(first[is_same].tolist(), second[is_same].tolist())):
        kept[worse] &= not kept[better]
    return kept
