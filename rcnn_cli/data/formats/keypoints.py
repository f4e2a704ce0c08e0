"""The keypoints of a COCO file's records, and their checks."""

import math
from contextlib import suppress
from dataclasses import replace

import msgspec
import numpy as np

from rcnn_cli.config.skeletons import is_mirroring, mirror_twins
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.dataset import Array, Dataset, Skeleton
from rcnn_cli.data.formats.coco import CocoCategory, CocoFile
from rcnn_cli.messages import first_few

MAX_KEYPOINTS = 1024
_NUMBERS = msgspec.json.Decoder(list[float | list[float]] | None, strict=False)


def parse_keypoints(written: msgspec.Raw) -> list[float] | None:
    """Return the numbers of a `keypoints` field, flat or a list for each point, or None if they are not numbers."""
    with suppress(msgspec.ValidationError):
        found = (_NUMBERS.decode(written) if written else None) or []
        numbers = [number for each in found for number in (each if isinstance(each, list) else [each])]
        return numbers if math.isfinite(sum(numbers)) else None
    return None


def with_keypoints(dataset: Dataset, file: CocoFile, findings: Findings) -> Dataset:
    """Return `dataset` with the points of its `file`. A class with fewer has the rest unlabelled."""
    annotations, objects, source = file.annotations or [], dataset.objects, dataset.source
    lists = [parse_keypoints(annotations[place].keypoints) for place in objects.places.tolist()]
    stated = [category for category in file.categories or () if _as(list[str | int], category.keypoints)]
    lengths = {len(category.keypoints) for category in stated} or {max(map(len, filter(None, lists)), default=0) // 3}
    if (count := max(lengths)) > MAX_KEYPOINTS:
        findings.add("error", source, f"it has {count:,} keypoints an object, and the limit is {MAX_KEYPOINTS:,}.")
        return dataset
    points, is_malformed = np.zeros((len(objects), count, 3)), np.zeros(len(objects), bool)
    for row, numbers in enumerate(lists):
        if numbers and len(numbers) in {3 * length for length in lengths}:
            points[row, : len(numbers) // 3] = np.reshape(numbers, (-1, 3))
        else:
            is_malformed[row] = numbers != []
    points[points[..., 2] <= 0] = 0
    what = f"whose `keypoints` are not an x, a y and a visibility for each of {count} points"
    findings.group("warning", source, objects.ids[is_malformed], "annotation", what, "Only their boxes count.")
    dataset = replace(dataset, objects=replace(objects, keypoints=points))
    _check_places(dataset, findings)
    return replace(dataset, skeleton=_skeleton(stated, count, source, findings))


def _as[T](kind: type[T], value: object) -> T | None:
    with suppress(msgspec.ValidationError):
        return msgspec.convert(value, kind)
    return None


def _skeleton(stated: list[CocoCategory], count: int, source: str, findings: Findings) -> Skeleton:
    if not stated:
        return Skeleton(tuple(map(str, range(count))))
    fullest = max(stated, key=lambda category: len(category.keypoints))
    names = tuple(map(str, fullest.keypoints))
    flips = {tuple(_as(list[int], each.flip_idx) or mirror_twins([*map(str, each.keypoints)])) for each in stated}
    if others := [each.name for each in stated if each.keypoints != fullest.keypoints]:
        fix = "A model has one list of points, so they share its places."
        findings.group("note", source, others, "class", f"with other keypoints than {fullest.name}'s", fix)
    flip_idx = flips.pop() if len(flips) == 1 else ()
    if flip_idx and not is_mirroring(flip_idx, count):
        fix = f"It needs the place, from 0, of the twin of each of the {count} points."
        findings.add("error", source, f"its `flip_idx` ({first_few(flip_idx, 12)}) does not pair the points up. {fix}")
    lines = _as(list[tuple[int, int]], fullest.skeleton) or []
    first = 0 if any(0 in line for line in lines) else 1  # COCO counts them from 1, and some tools from 0
    lines = [(a - first, b - first) for a, b in lines]
    return Skeleton(names, flip_idx, tuple(line for line in lines if min(line) >= 0 and max(line) < count))


def _check_places(dataset: Dataset, findings: Findings) -> None:
    objects, source = dataset.objects, dataset.source
    xy, is_labelled = objects.keypoints[..., :2], objects.keypoints[..., 2] > 0
    if len(objects) and not is_labelled.any():
        fix = "Give the keypoints' own file with --data, or MODEL.KEYPOINTS_ON False."
        findings.add("error", source, f"MODEL.KEYPOINTS_ON needs `keypoints`, and no annotation has any. {fix}")
    elif len(objects) and xy.max() <= 1.01 and np.nanmax(objects.boxes_xywh) > 2:
        findings.add("error", source, "its `keypoints` are in fractions of the picture. Give them in pixels.")
    else:
        astray = (_is_outside(xy, objects.boxes_xywh) & is_labelled).sum(1)
        what, fix = "with most keypoints outside its `bbox`", "A model finds points only within the box."
        findings.group("warning", source, objects.ids[2 * astray > is_labelled.sum(1)], "annotation", what, fix)


def _is_outside(xy: Array, boxes_xywh: Array) -> Array:
    low, sides = boxes_xywh[:, None, :2], boxes_xywh[:, None, 2:]
    return np.asarray(((xy < low - 0.05 * sides - 1) | (xy > low + 1.05 * sides + 1)).any(2))
