"""A COCO annotation file as a `Dataset`, with its boxes not yet checked."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Raw, Struct

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.dataset import TEXT, THUMBNAIL, Array, Dataset, Id, Images, Objects, Ragged
from rcnn_cli.data.file_names import path_parts
from rcnn_cli.data.formats.coco_repairs import boxes_from_masks, with_cvat_meanings
from rcnn_cli.files.read import read_json

_WHOLE_NUMBER = re.compile(r"\s*(-?(?:0|[1-9][0-9]{0,30}))(\.0*)?\s*")
_BACKGROUND = re.compile(r"_*(background|bg)_*|_+ignore_+", re.IGNORECASE)
ABSENT = Raw()
_NO_BOX = (float("nan"),) * 4


Number = float | str | None  # for an optional number, files also have "" or "n/a"
# Any JSON value, so that a malformed `bbox` drops one annotation and does not fail the whole file.
WrittenBox = tuple[Any, ...] | dict[str, Any] | str | float | bool | None


class CocoImage(Struct, gc=False, omit_defaults=True):
    id: Id
    file_name: str | None = None
    width: Number = None
    height: Number = None
    video_id: Id | None = None
    coco_url: Any = None  # LVIS has this in place of `file_name`; the next two fields are also LVIS's
    neg_category_ids: list[Id] | None = None
    not_exhaustive_category_ids: list[Id] | None = None

    @property
    def name(self) -> str:
        """The `file_name`, or else the last folder and file name of `coco_url`, as in `val2017/000000000139.jpg`."""
        return self.file_name or ("/".join(path_parts(self.coco_url)[-2:]) if isinstance(self.coco_url, str) else "")


class CocoCategory(Struct, gc=False, omit_defaults=True):
    id: Id
    name: str | int | None = None
    supercategory: Any = None
    frequency: Any = None
    keypoints: Any = None
    skeleton: Any = None
    kpt_shape: Any = None  # this and the next are YOLO's
    flip_idx: Any = None


class CocoAnnotation(Struct, gc=False, omit_defaults=True):
    image_id: Id
    id: Id | None = None
    category_id: Id | None = None
    bbox: WrittenBox = None
    area: Number = None
    iscrowd: Number | bool = None
    ignore: Number | bool = None
    is_difficult: Any = None  # VOC's `difficult`. It comes with an `iscrowd`, for other tools' scorers
    segmentation: Raw = ABSENT
    attributes: Raw = ABSENT
    keypoints: Raw = ABSENT


class CocoFile(Struct):
    images: list[CocoImage]
    annotations: list[CocoAnnotation] | None = None
    categories: list[CocoCategory] | None = None


def normalised_id(id: Id) -> Id:
    """Normalise an id for use as a dictionary key, so that 1, 1.0 and "1" are the same."""
    if isinstance(id, str):
        return int(number[1]) if (number := _WHOLE_NUMBER.fullmatch(id)) else id
    return id  # 1 and 1.0 are already equal, and hash alike


def sort_key(id: Id) -> tuple[bool, Id]:
    """Return a key that sorts numeric ids before text ids."""
    return isinstance(normalised_id(id), str), normalised_id(id)


def look_up(ids: Sequence[Id | None], places: dict[Id, int]) -> Array:
    """Return `places[normalised_id(id)]` for each of `ids`, as an array, with -1 for an id that is missing."""
    distinct = {id: -1 if id is None else places.get(normalised_id(id), -1) for id in set(ids)}
    return np.fromiter(map(distinct.__getitem__, ids), np.int64, len(ids))


def boxes_of(written: Sequence[WrittenBox]) -> Array:
    """Convert `bbox` fields to an array [N, 4], with NaN for anything missing or not a number."""
    numbers = list(chain.from_iterable(box if type(box) is tuple and len(box) == 4 else _NO_BOX for box in written))
    with suppress(ValueError, TypeError, OverflowError):
        return np.fromiter(numbers, np.float64, len(numbers)).reshape(-1, 4)
    return _numbers([str(number) for number in numbers]).reshape(-1, 4)


def _numbers(written: Sequence[Number]) -> Array:
    """Convert JSON fields to an array of floats, with NaN for anything missing or not a number."""

    def number(text: str) -> float:
        try:
            return 1.0 if text.lower() == "true" else float(text)
        except ValueError:
            return float("nan")

    return np.array([number(each) if type(each) is str else each for each in written], np.float64)


def read_coco(path: Path, findings: Findings, with_masks: bool = False) -> Dataset:
    """Read a COCO annotation file, and add its problems to `findings`."""
    return dataset_of(read_coco_file(path), str(path), findings, with_masks)


def read_coco_file(path: Path) -> CocoFile:
    kind = "a COCO annotation file, which is an object with `images`, `annotations` and `categories`"
    return read_json(path, CocoFile, kind)


def dataset_of(
    file: CocoFile, source: str, findings: Findings, with_masks: bool, literal: bool = False, all_classes: bool = False
) -> Dataset:
    """Convert a file's records, which every format is first read into, and add their problems to `findings`.

    `literal` skips the repairs for particular tools (see coco_repairs.py) and keeps background categories. That is how
    older runs, which stored no split, read their data. `all_classes` only keeps those categories.
    """
    annotations = file.annotations or []
    places = _image_places(file.images, source, findings)
    listed = (file.categories or []) if literal or all_classes else _without_background(file, source, findings)
    classes, categories = _classes(listed, annotations, source, findings)
    label_of_class = {name: label for label, name in enumerate(classes, 1)}
    labels = {normalised_id(id): label_of_class[name] for id, name in categories}
    objects = _objects(annotations, places, labels, with_masks)
    if not literal:
        masks = [annotation.segmentation for annotation in annotations]
        objects = with_cvat_meanings(objects, [each.attributes for each in annotations], masks, source, findings)
        objects = boxes_from_masks(objects, masks, source, findings)
    with np.errstate(all="ignore"):
        areas = np.where(np.isfinite(objects.areas), objects.areas, objects.boxes_xywh[:, 2:].prod(1))
    _report_strays(annotations, objects, source, findings)
    order = np.argsort(objects.images, kind="stable")
    order = order[((objects.images >= 0) & (objects.labels > 0))[order]]
    images = _images(file.images, objects.images, labels)
    frequencies = {_name(each): each.frequency for each in listed if each.frequency in ("r", "c", "f")}
    return Dataset((source,), classes, categories, images, replace(objects, areas=areas)[order], frequencies)


def _image_places(images: list[CocoImage], source: str, findings: Findings) -> dict[Id, int]:
    names = defaultdict(list)
    for image in images:
        names[normalised_id(image.id)].append(image.name)
    shared = [f"{id}: {' and '.join(files[:3])}" for id, files in names.items() if len(files) > 1]
    findings.group("error", source, shared, "id", "given to several images", "Give each image an id of its own.")
    repeated = [name for name, count in Counter(image.name for image in images).items() if name and count > 1]
    findings.group("warning", source, repeated, "file", "listed more than once", "Each entry has only its own boxes.")
    if not images:
        findings.add("error", source, "it lists no images.")
    return {normalised_id(image.id): place for place, image in enumerate(images)}


def _images(images: list[CocoImage], annotated: Array, labels: dict[Id, int]) -> Images:
    count = len(images)
    sizes = _numbers([side for image in images for side in (image.width, image.height)]).reshape(-1, 2)
    return Images(
        ids=np.array([str(id) if type(id := image.id) is int else json.dumps(id) for image in images], TEXT),
        names=np.array([image.name for image in images], TEXT),
        is_annotated=np.isin(np.arange(count), annotated),
        paths=np.zeros(count, bytes),
        sizes=np.nan_to_num(sizes).clip(0, 1 << 30).round().astype(np.int64),
        upright=np.ones(count, bool),
        box_scales=np.ones((count, 2)),
        digests=np.zeros(count, np.uint64),
        contents=np.zeros(count, np.uint64),
        thumbnails=np.zeros((count, *THUMBNAIL), np.uint8),
        videos=np.array(
            ["" if image.video_id is None else str(normalised_id(image.video_id)) for image in images], TEXT
        ),
        is_federated=np.array([image.neg_category_ids is not None for image in images], bool),
        absent=_label_lists([image.neg_category_ids or [] for image in images], labels),
        incomplete=_label_lists([image.not_exhaustive_category_ids or [] for image in images], labels),
        proposals=Ragged.of(np.zeros((0, 4), np.float32), np.zeros(count, np.int64)),
    )


def _label_lists(lists: list[list[Id]], labels: dict[Id, int]) -> Ragged:
    """Convert each image's list of category ids to labels, with 0 for a category that is not listed."""
    return Ragged.of(look_up(list(chain.from_iterable(lists)), labels).clip(min=0), [len(ids) for ids in lists])


def _without_background(file: CocoFile, source: str, findings: Findings) -> list[CocoCategory]:
    """Return the categories without unused ones named like "background", which labelme and many scripts add."""
    used = _used_categories(file.annotations or [])
    listed = file.categories or []
    empty = [each for each in listed if normalised_id(each.id) not in used and _BACKGROUND.fullmatch(_name(each))]
    findings.group("note", source, [each.name for each in empty], "name", "with no annotations", "Not a class.")
    return [each for each in listed if each not in empty]


def _used_categories(annotations: Sequence[CocoAnnotation]) -> set[Id]:
    return {normalised_id(id) for id in {annotation.category_id for annotation in annotations} if id is not None}


def _classes(
    listed: list[CocoCategory], annotations: Sequence[CocoAnnotation], source: str, findings: Findings
) -> tuple[tuple[str, ...], tuple[tuple[Id, str], ...]]:
    """Return the class names in order of category id, and the (id, class name) of each category.

    A category that serves only as the supercategory of others is not a class.
    """
    used = _used_categories(annotations)
    children = Counter(str(category.supercategory) for category in listed)

    def is_heading(category: CocoCategory) -> bool:
        others = children[str(category.name)] - (category.supercategory == category.name)
        return category.name is not None and normalised_id(category.id) not in used and others > 0

    headings = [category.name for category in listed if is_heading(category)]
    findings.group("note", source, headings, "name", "used only as a supercategory", "Not counted as a class.")
    categories = tuple(dict.fromkeys((category.id, _name(category)) for category in listed if not is_heading(category)))
    names = defaultdict(set)
    for id, name in categories:
        names[normalised_id(id)].add(name)
    clashes = [f"{id}: {' and '.join(sorted(some))}" for id, some in names.items() if len(some) > 1]
    findings.group("error", source, clashes, "id", "given to several categories", "Give each an id of its own.")
    merged = [name for name, count in Counter(chain.from_iterable(names.values())).items() if count > 1]
    findings.group("warning", source, merged, "name", "given to several categories", "Each name is one class.")
    by_id = sorted(categories, key=lambda category: sort_key(category[0]))
    return tuple(dict.fromkeys(name for _, name in by_id)), categories


def _name(category: CocoCategory) -> str:
    written = "" if category.name is None else unicodedata.normalize("NFC", str(category.name)).strip()
    return written or str(normalised_id(category.id))


def _objects(
    annotations: Sequence[CocoAnnotation], image_places: dict[Id, int], labels: dict[Id, int], with_masks: bool
) -> Objects:
    boxes = boxes_of([annotation.bbox for annotation in annotations])
    areas = _numbers([annotation.area for annotation in annotations])
    is_crowd = _numbers([annotation.iscrowd for annotation in annotations]) > 0
    is_difficult = is_crowd & np.array([annotation.is_difficult == 1 for annotation in annotations], bool)
    masks = [annotation.segmentation for annotation in annotations] if with_masks else []
    return Objects(
        ids=np.array([f"no. {n}" if each.id is None else str(each.id) for n, each in enumerate(annotations, 1)], TEXT),
        images=look_up([annotation.image_id for annotation in annotations], image_places),
        labels=look_up([annotation.category_id for annotation in annotations], labels),
        boxes_xywh=boxes,
        areas=areas,
        is_crowd=is_crowd & ~is_difficult,
        is_ignored=_numbers([annotation.ignore for annotation in annotations]) > 0,
        masks=Ragged.of(np.frombuffer(b"".join(masks), np.uint8), [len(mask) for mask in masks] or [0] * len(boxes)),
        is_difficult=is_difficult,
        places=np.arange(len(boxes), dtype=np.int32),
        keypoints=np.zeros((len(boxes), 0, 3)),
    )


def _report_strays(annotations: Sequence[CocoAnnotation], objects: Objects, source: str, findings: Findings) -> None:
    listed = objects.images >= 0
    findings.group("warning", source, objects.ids[~listed], "annotation", "on an image that is not listed", "Left out.")
    strays = [annotations[place] for place in np.flatnonzero(listed & (objects.labels < 0)).tolist()]
    unnamed = [stray.id for stray in strays if stray.category_id is None]
    findings.group(
        "error",
        source,
        unnamed,
        "annotation",
        "with no `category_id`",
        "Give every object a class, listed in `categories`, and export again.",
    )
    unlisted = list(dict.fromkeys(stray.category_id for stray in strays if stray.category_id is not None))
    findings.group(
        "error",
        source,
        unlisted,
        "`category_id` value",
        "missing from `categories`",
        "List each there, or remove its annotations.",
    )
    if repeats := len(annotations) - len(set(ids := [each.id for each in annotations]) - {None}) - ids.count(None):
        findings.add(
            "note",
            source,
            f"{repeats:,} of its annotation ids are duplicates. All are kept: no result depends on them.",
        )
