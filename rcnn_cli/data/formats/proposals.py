"""Stored proposals, which an RPN writes and Fast R-CNN reads: ours (.npz) and Detectron's (.pkl)."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rcnn_cli.data.dataset import Array, Dataset, Id, Ragged
from rcnn_cli.data.formats.coco import look_up, normalised_id
from rcnn_cli.files.atomic import atomic_write
from rcnn_cli.files.downloads import fetch
from rcnn_cli.files.read import require_known_version
from rcnn_cli.files.safe_pickle import read_pickle
from rcnn_cli.messages import InputError, counted, first_few

FORMAT_VERSION = 1


class _Stored(NamedTuple):
    ids: list[Id]
    names: list[str] | None
    boxes: Ragged


def write_proposals(path: Path, dataset: Dataset, boxes: Ragged, scores: Array) -> None:
    """Write a proposal file. `boxes` has a row for each image, best first, as half-open xyxy in original pixels."""
    about = {"format_version": FORMAT_VERSION, "ids": dataset.images.own_ids(), "names": dataset.images.names.tolist()}
    with atomic_write(path) as partial, partial.open("wb") as file:
        np.savez(
            file,
            about=np.frombuffer(json.dumps(about).encode(), np.uint8),
            counts=boxes.lengths,
            boxes=boxes.values,
            scores=scores,
        )


def with_proposals(dataset: Dataset, source: str) -> Dataset:
    path = fetch(source)
    try:
        stored = _ours(path) if zipfile.is_zipfile(path) else _detectrons(read_pickle(path))
    except (KeyError, TypeError, ValueError, AttributeError, OSError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{source} is not a proposal file, such as `rcnn eval` writes for an RPN: {error!r}."
        ) from error
    images = dataset.images
    rows = look_up(images.own_ids(), {normalised_id(id): row for row, id in enumerate(stored.ids)})
    absent = rows < 0
    if stored.names is not None and not absent.all():
        absent |= np.array(stored.names)[rows] != images.names
    # Detectron's files have only ids, and two splits often both count from 1.
    if absent.any() or (stored.names is None and len(stored.ids) != len(images)):
        why = f"lacks {first_few(images.names[absent])}" if absent.any() else f"not {len(images):,}"
        raise InputError(
            f"The proposal file {source} does not fit {dataset.source}: it has {counted(len(stored.ids), 'image')}, "
            f"and {why}. "
            f"Make one with `rcnn eval RPN_MODEL --data {dataset.source}`."
        )
    return replace(dataset, images=replace(images, proposals=stored.boxes[rows]))


def _ours(path: Path) -> _Stored:
    with np.load(path, allow_pickle=False) as arrays:
        about = json.loads(arrays["about"].tobytes())
        require_known_version(path, about["format_version"], FORMAT_VERSION)
        return _Stored(about["ids"], about["names"], Ragged.of(arrays["boxes"].reshape(-1, 4), arrays["counts"]))


def _detectrons(content: object) -> _Stored:
    if not isinstance(content, dict):
        raise TypeError("it holds no dictionary")
    ids = np.asarray(content["ids" if "ids" in content else "indexes"]).tolist()
    lists = [np.asarray(boxes, np.float32).reshape(-1, 4) for _, boxes in zip(ids, content["boxes"], strict=True)]
    corners = np.concatenate(lists) + np.array([0, 0, 1, 1], np.float32)  # Detectron's x2 and y2 are inclusive
    return _Stored(ids, None, Ragged.of(corners, [len(boxes) for boxes in lists]))


def tidy(boxes: Array, size: Array, offset: int) -> Array:
    """Filter one image's stored proposals as Detectron does: clip, deduplicate, and keep those over 2 pixels a side."""
    boxes = boxes.clip([0, 0, offset, offset], [*(size - offset), *size]).astype(np.float32)
    boxes = distinct(boxes, 1, offset)
    return boxes[(boxes[:, 2:] - boxes[:, :2] > 2).all(1)]


def distinct(boxes: Array, scale: float | Array, offset: int) -> Array:
    """Drop each box whose corners, once scaled and rounded, equal those of an earlier box."""
    rounded = ((boxes - [0, 0, offset, offset]) * scale).round() + 0.0
    firsts: Array = np.sort(np.unique(rounded, axis=0, return_index=True)[1])
    return boxes[firsts]


def outside_crowds(boxes: Array, crowds: Array, threshold: float) -> Array:
    """Return the boxes with at most `threshold` of their area in any one crowd region, or all if `threshold` is 0.

    The objects within a crowd region are not annotated one by one.
    """
    sides = np.minimum(boxes[:, None, 2:], crowds[:, 2:]) - np.maximum(boxes[:, None, :2], crowds[:, :2])
    shared = sides.clip(min=0).prod(2).max(1, initial=0)
    return boxes[shared <= threshold * (boxes[:, 2:] - boxes[:, :2]).prod(1)] if threshold else boxes
