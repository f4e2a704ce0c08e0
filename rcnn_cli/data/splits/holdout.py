"""Choosing validation images for data that comes with none.

Each image's name is hashed to a number from 0 to 1, its *draw*, and the image is held out if that is under 0.1. A draw
does not depend on other images, so adding images moves no existing one into validation, unless the data is only a few
video clips. Related images (see near_duplicates.py) stay on the same side of the split.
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
_LEAST_SHARE = 0.04  # if one group has nearly all images and less than this is held out, use a narrower grouping
_NEARLY_ALL = 0.8
_BY_CHANCE = 4  # a difference of this many images may be mere chance
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,18})([^0-9]*)", re.DOTALL)


def hold_out(dataset: Dataset, findings: Findings, trained: Array, validated: Array) -> Array:
    """Return a mask [I] of the validation images.

    Those that an earlier run `trained` or `validated` on stay on their side.
    """
    groupings = kinships(dataset.images) if (dataset.object_counts() > 0).sum() > 1 else []
    for kinship in groupings:
        is_last = kinship is groupings[-1]
        draws = _group_draws(kinship.groups, np.where(validated, 0, _draws(kinship, prefer_end=is_last)))
        held = _choose(dataset, kinship.groups, draws, trained, keep_classes=True)
        if is_last and not held.any():
            held = _choose(dataset, kinship.groups, draws, trained, keep_classes=False)
        is_lopsided = not is_last and np.bincount(kinship.groups).max() > _NEARLY_ALL * len(held)
        if held.any() and not (is_lopsided and held.mean() < _LEAST_SHARE):
            _report(dataset, findings, held, widest=groupings[0].groups)
            return held
    if len(dataset.objects):
        message = "it has too few different images to split, so scores are on the training images."
        findings.add("warning", dataset.source, message)
    return np.zeros(len(dataset.images), bool)


def _report(dataset: Dataset, findings: Findings, held: Array, widest: Array) -> None:
    count = counted(int(held.sum()), "image")
    message = f"it comes with no validation file, so a fixed tenth ({count}) is held out. --val names one."
    findings.add("note", dataset.source, message)
    if np.isin(widest[held], widest[~held]).any():
        message = (
            "its pictures are too alike to be split apart, like the frames of one clip, so its scores may be too good. "
            "Give pictures of another scene with --val."
        )
        findings.add("warning", dataset.source, message)


def _draws(kinship: Kinship, prefer_end: bool) -> Array:
    """Return each image's draw.

    With `prefer_end`, if nearly all images form one numbered sequence, its last tenth draws lowest, since those frames
    have the fewest close neighbours in the rest.
    """
    draws = np.array([_draw(family.rpartition("/")[2]) for family in kinship.families])
    if prefer_end:
        rows = max(sequences(kinship.families).values(), key=len, default=np.zeros(0, int))
        if len(rows) > _NEARLY_ALL * len(draws):
            draws[rows] = 1 - (np.arange(len(rows)) + 0.5) / len(rows)
    return draws


def _draw(name: str) -> float:
    """Hash `name` to a uniform number from 0 to 1.

    Of ten names that differ only in a number's last digit, exactly one gets under 0.1.
    """
    if numbered := _LAST_NUMBER.fullmatch(name):
        decade, digit = divmod(int(numbered[2]), 10)
        return (_uniform(f"{numbered[1]}{decade}{numbered[3]}") + digit / 10) % 1
    return _uniform(name)


def _uniform(text: str) -> float:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:6]) / 2**48


def _group_draws(groups: Array, draws: Array) -> Array:
    """Give each image its group's highest draw, so that adding a related image can only move a group into training.

    Where most images have a near-duplicate, that would leave too few to validate on, so each group takes the draw of
    its first image instead.
    """
    highest = np.zeros(len(draws))
    np.maximum.at(highest, groups, draws)
    strict, lenient = ((each[groups] < _SHARE).sum() for each in (highest, draws))
    return np.asarray((draws if lenient > 2 * strict + _BY_CHANCE else highest)[groups])


def _choose(dataset: Dataset, groups: Array, draws: Array, trained: Array, keep_classes: bool) -> Array:
    """Return a mask of the groups that drew under 0.1, plus the next lowest with an object if those have none.

    At most half of the images are held out. With `keep_classes`, a group that has the last training objects of a class
    is never held out.
    """
    by_draw = np.lexsort((groups, draws))
    by_draw = by_draw[~np.isin(groups[by_draw], groups[trained])]
    held, has_objects = np.zeros(len(groups), bool), False
    room, left = len(groups) // 2, _class_counts(dataset, None)
    for rows in np.split(by_draw, np.flatnonzero(np.diff(groups[by_draw])) + 1) if len(by_draw) else []:
        is_drawn = draws[rows[0]] < _SHARE
        if has_objects and not is_drawn:
            break
        taken = _class_counts(dataset, rows)
        is_spare = (left > taken)[taken > 0].all() if keep_classes else left.sum() > taken.sum()
        if is_spare and len(rows) <= room and (is_drawn or taken.any()):
            held[rows] = True
            room, left, has_objects = room - len(rows), left - taken, has_objects or bool(taken.any())
    return held & has_objects


def _class_counts(dataset: Dataset, rows: Array | None) -> Array:
    """Count the non-crowd objects of each class in the images at `rows`, or in all images if `rows` is None."""
    parts = [dataset.objects] if rows is None else [dataset.objects_of(row) for row in rows.tolist()]
    labels = np.concatenate([part.labels[~part.is_crowd] for part in parts])
    return np.bincount(labels, minlength=len(dataset.classes) + 1)


def hold_out_by_name(dataset: Dataset) -> Array:
    """Repeat the choice of older runs, which stored no split: the tenth of the images whose names hash lowest."""
    draws = np.array([hashlib.sha256(name.encode()).hexdigest() for name in dataset.images.names.tolist()])
    annotated = dataset.object_counts() > 0
    held = np.zeros(len(draws), bool)
    if annotated.sum() < 2:
        return held
    total = max(1, round(len(draws) / 10))
    of_annotated = max(1, round(total * annotated.mean()))
    for kind, count in ((annotated, of_annotated), (~annotated, total - of_annotated)):
        drawn = np.flatnonzero(kind)[np.argsort(draws[kind], kind="stable")]
        held[list(islice(_spare(dataset, drawn), count)) or drawn[:count]] = True
    return held


def _spare(dataset: Dataset, images: Array) -> Iterator[int]:
    """Yield those of `images` that can be held out, one after another, without removing the last objects of a class."""
    left = np.bincount(dataset.objects.labels, minlength=len(dataset.classes) + 1)
    for image in images.tolist():
        taken = np.bincount(dataset.objects_of(image).labels, minlength=len(left))
        if (left > taken)[taken > 0].all():
            left -= taken
            yield image
