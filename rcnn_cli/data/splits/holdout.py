"""Choosing validation images for data that comes with none.

Every image draws a lot from 0 to 1 by its name, and validates if that is under a tenth. No lot depends on another
image, so adding images moves none into validation, unless the data is only a few clips. Relatives stay on one side.
"""

import hashlib
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.dataset import Array, Dataset
from rcnn_cli.data.splits.near_duplicates import Kinship, kinships, sequences
from rcnn_cli.messages import counted

_SHARE = 0.1
_LEAST_SHARE = 0.04  # beside one group of nearly all; with less, that group is cut
_NEARLY_ALL = 0.8
_BY_CHANCE = 4  # images
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,18})([^0-9]*)", re.DOTALL)


def hold_out(dataset: Dataset, findings: Findings, trained: Array, validated: Array) -> Array:
    """Which images validate [I]. Those that an earlier run `trained` or `validated` on stay on their side."""
    ideas = kinships(dataset.images) if (dataset.object_counts() > 0).sum() > 1 else []
    for kinship in ideas:
        is_last = kinship is ideas[-1]
        lots = _group_lots(kinship.groups, np.where(validated, 0, _lots(kinship, prefer_end=is_last)))
        held = _choose(dataset, kinship.groups, lots, trained, keep_classes=True)
        if is_last and not held.any():
            held = _choose(dataset, kinship.groups, lots, trained, keep_classes=False)
        is_lopsided = not is_last and np.bincount(kinship.groups).max() > _NEARLY_ALL * len(held)
        if held.any() and not (is_lopsided and held.mean() < _LEAST_SHARE):
            _tell(dataset, findings, held, widest=ideas[0].groups)
            return held
    if len(dataset.objects):
        message = "it has too few different images to split, so scores are on the training images."
        findings.add("warning", dataset.source, message)
    return np.zeros(len(dataset.images), bool)


def _tell(dataset: Dataset, findings: Findings, held: Array, widest: Array) -> None:
    count = counted(int(held.sum()), "image")
    message = f"it comes with no validation file, so a fixed tenth ({count}) is held out. --val names one."
    findings.add("note", dataset.source, message)
    if np.isin(widest[held], widest[~held]).any():
        message = (
            "its pictures are too alike to be split apart, like the frames of one clip, so its scores may be too good. "
            "Give pictures of another scene with --val."
        )
        findings.add("warning", dataset.source, message)


def _lots(kinship: Kinship, prefer_end: bool) -> Array:
    """With `prefer_end`, a single numbered sequence gives up its last tenth, which has the fewest close neighbours."""
    lots = np.array([_lot(family.rpartition("/")[2]) for family in kinship.families])
    if prefer_end:
        rows = max(sequences(kinship.families).values(), key=len, default=np.zeros(0, int))
        if len(rows) > _NEARLY_ALL * len(lots):
            lots[rows] = 1 - (np.arange(len(rows)) + 0.5) / len(rows)
    return lots


def _lot(name: str) -> float:
    """Uniform from 0 to 1. Of ten names that differ only in a number's last digit, exactly one draws under a tenth."""
    if numbered := _LAST_NUMBER.fullmatch(name):
        decade, digit = divmod(int(numbered[2]), 10)
        return (_uniform(f"{numbered[1]}{decade}{numbered[3]}") + digit / 10) % 1
    return _uniform(name)


def _uniform(text: str) -> float:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:6]) / 2**48


def _group_lots(groups: Array, lots: Array) -> Array:
    """For each image, its group's highest lot, so that a new relative can only move a group into training.

    Where most images have a look-alike, that would leave little to validate on, and a group takes its first image's.
    """
    highest = np.zeros(len(lots))
    np.maximum.at(highest, groups, lots)
    strict, lenient = ((each[groups] < _SHARE).sum() for each in (highest, lots))
    return np.asarray((lots if lenient > 2 * strict + _BY_CHANCE else highest)[groups])


def _choose(dataset: Dataset, groups: Array, lots: Array, trained: Array, keep_classes: bool) -> Array:
    """The groups that drew under a tenth, and the next lowest if those have no object. At most half of the images.

    With `keep_classes`, no group goes that has the last objects of a class.
    """
    by_lot = np.lexsort((groups, lots))
    by_lot = by_lot[~np.isin(groups[by_lot], groups[trained])]
    held, has_objects = np.zeros(len(groups), bool), False
    room, left = len(groups) // 2, _class_counts(dataset, None)
    for rows in np.split(by_lot, np.flatnonzero(np.diff(groups[by_lot])) + 1) if len(by_lot) else []:
        is_drawn = lots[rows[0]] < _SHARE
        if has_objects and not is_drawn:
            break
        taken = _class_counts(dataset, rows)
        is_spare = (left > taken)[taken > 0].all() if keep_classes else left.sum() > taken.sum()
        if is_spare and len(rows) <= room and (is_drawn or taken.any()):
            held[rows] = True
            room, left, has_objects = room - len(rows), left - taken, has_objects or bool(taken.any())
    return held & has_objects


def _class_counts(dataset: Dataset, rows: Array | None) -> Array:
    """The number of objects to learn of each class, in the images of `rows` or in all."""
    parts = [dataset.objects] if rows is None else [dataset.objects_of(row) for row in rows.tolist()]
    labels = np.concatenate([part.labels[~part.is_crowd] for part in parts])
    return np.bincount(labels, minlength=len(dataset.classes) + 1)


def hold_out_by_name(dataset: Dataset) -> Array:
    """The choice of a run that stored no split, which has to be made again as it was: a tenth by their names' hash."""
    lots = np.array([hashlib.sha256(name.encode()).hexdigest() for name in dataset.images.names.tolist()])
    annotated = dataset.object_counts() > 0
    held = np.zeros(len(lots), bool)
    if annotated.sum() < 2:
        return held
    total = max(1, round(len(lots) / 10))
    of_annotated = max(1, round(total * annotated.mean()))
    for kind, count in ((annotated, of_annotated), (~annotated, total - of_annotated)):
        drawn = np.flatnonzero(kind)[np.argsort(lots[kind], kind="stable")]
        held[list(islice(_spare(dataset, drawn), count)) or drawn[:count]] = True
    return held


def _spare(dataset: Dataset, images: Array) -> Iterator[int]:
    """Those of `images` that can go, one after another, without taking the last of some class with them."""
    left = np.bincount(dataset.objects.labels, minlength=len(dataset.classes) + 1)
    for image in images.tolist():
        taken = np.bincount(dataset.objects_of(image).labels, minlength=len(left))
        if (left > taken)[taken > 0].all():
            left -= taken
            yield image
