"""Comparing training data with validation data: images that are in both, and classes that one of them lacks."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.dataset import Array, Dataset, Images, union
from rcnn_cli.data.images.decode import read_image
from rcnn_cli.data.splits.near_duplicates import grouped, identical, merged, near_duplicates, source_names

_SHARED = "identical to a training image"
TOO_GOOD = "Its scores will be too good."


def without_leaks(train: Dataset, tests: Sequence[Dataset], findings: Findings) -> Dataset:
    """Return `train` without the images that are also in one of `tests`.

    A test set that is itself one of the training files removes nothing, and only gets a warning.
    """
    own_files = {Path(file).resolve() for file in train.files}
    if others := [each for each in tests if Path(each.source).resolve() not in own_files]:
        train = _apart_from(train, union(others), findings)
    for each in tests:
        seen = each.images.names[np.isin(each.images.contents, train.images.contents)]
        findings.group("warning", each.source, seen, "image", _SHARED, TOO_GOOD)
    return train


def _apart_from(train: Dataset, val: Dataset, findings: Findings) -> Dataset:
    """Drop the training images that are identical to one in `val`. Near-duplicates are kept, and reported."""
    count = len(train.images)
    images = Images.joined([train.images, val.images])
    alike = near_duplicates(images)
    same = _identical_in_any_format(images, alike, count)
    in_val, in_train = np.isin(same[:count], same[count:]), np.isin(same[count:], same[:count])
    if in_val[train.objects.images].all():  # the same set twice, which is how people check that a model can learn
        return train
    findings.group(
        "warning", val.source, val.images.names[in_train], "image", _SHARED, "That copy is left out of training."
    )
    names = zip(images.names.tolist(), source_names(images))
    copies = grouped([source.rpartition("/")[2] if ".rf." in name else row for row, (name, source) in enumerate(names)])
    related = merged(alike, copies)
    train_name_by_group = dict(zip(related[:count][~in_val].tolist(), train.images.names[~in_val].tolist()))
    pairs = [
        f"{name} like {train_name_by_group[group]}"
        for name, group in zip(val.images.names.tolist(), related[count:].tolist())
        if group in train_name_by_group
    ]
    fix = "Its scores may be too good: keep such near-duplicates in one split."
    findings.group("warning", val.source, pairs, "image", "nearly identical to a training image", fix)
    return train.with_images(~in_val)


def _identical_in_any_format(images: Images, alike: Array, count: int) -> Array:
    """Group the identical images, of which the first `count` are for training and the rest for validation.

    Checksums miss a JPEG that was saved again as a PNG, so near-duplicates in different formats are decoded in full.
    """
    formats = np.array([os.path.splitext(path)[1].lower() for path in images.paths.tolist()])  # noqa: PTH122 (bytes)
    in_both = np.intersect1d(alike[:count], alike[count:])
    suspects = np.isin(alike, np.intersect1d(in_both, alike[formats != formats[alike]]))
    keys: list[object] = list(range(len(images)))
    for row in np.flatnonzero(suspects).tolist():
        if not (decoded := read_image(images.paths[row], images.upright[row])).is_deep:
            keys[row] = decoded.size, decoded.digest()
    return merged(identical(images), grouped(keys))


def compare_classes(annotated: Dataset, train: Dataset, val: Dataset, findings: Findings, held_out: bool) -> None:
    """Report the classes that cannot be learnt, or cannot be scored.

    `annotated` is the training files as they were read, and `train` is the part of them that is trained on.
    """
    train_classes, val_classes = _with_objects(train), _with_objects(val)
    unlearnt = sorted(val_classes.intersection(train.classes) - train_classes)
    what = "annotated only in the validation data"
    findings.group("warning", train.source, unlearnt, "class", what, "They cannot be learnt.")
    only_crowds = sorted(set(annotated.annotated_classes()) - _with_objects(annotated))
    fix = "They cannot be learnt. If those are single objects, set their `iscrowd` to 0."
    findings.group("warning", train.source, only_crowds, "class", "annotated only as crowds", fix)
    if val_classes:
        what, outcome = "with no object to validate on", "They have no score, and no say in which weights are best."
        findings.group(
            "note" if held_out else "warning", val.source, sorted(train_classes - val_classes), "class", what, outcome
        )


def _with_objects(dataset: Dataset) -> set[str]:
    return set(dataset.without_crowds().annotated_classes())
