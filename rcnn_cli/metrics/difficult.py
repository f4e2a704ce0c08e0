"""Pascal VOC's `difficult` objects, as changes to the data after which COCO's scorer treats them as VOC's does.

Missing one costs nothing, and a detection that matches one is neither right nor wrong. Unlike a crowd, it takes the
usual IoU to match one, so a stray box that merely lies within it is still wrong.
"""

from dataclasses import replace

import numpy as np
from hotcoco import mask as rle_ops

from rcnn_cli.data.dataset import Array, Dataset, Objects
from rcnn_cli.data.formats.coco_results import Results

_BEYOND_ALL_SIZES = 1e11  # the scorer ignores an object whose area is in none of its ranges


def with_difficult_as_crowds(dataset: Dataset) -> Dataset:
    """So that they count nowhere as objects to find."""
    objects = dataset.objects
    return replace(dataset, objects=replace(objects, is_crowd=objects.is_crowd | objects.is_difficult))


def with_spare_copies(dataset: Dataset, results: Results) -> Dataset:
    """Append a copy of a difficult object for each further detection on it, as the scorer matches each just once."""
    objects, rows = dataset.objects, list[int]()
    order = np.argsort(results.images, kind="stable")
    starts = np.searchsorted(results.images[order], np.arange(len(dataset.images) + 1))
    for row in np.flatnonzero(objects.is_difficult).tolist():
        found = order[starts[objects.images[row]] : starts[objects.images[row] + 1]]
        if len(found := found[results.labels[found] == objects.labels[row]]) > 1:
            ious = np.asarray(rle_ops.iou(results.boxes_xywh[found], objects.boxes_xywh[[row]], [0]))
            rows += [row] * (int((ious >= 0.5).sum()) - 1)
    return replace(dataset, objects=Objects.joined([objects, objects[np.array(rows)]])) if rows else dataset


def areas_and_crowds(objects: Objects) -> tuple[Array, Array]:
    """Return the `area` and `iscrowd` to give the scorer."""
    return np.where(objects.is_difficult, _BEYOND_ALL_SIZES, objects.areas), objects.is_crowd & ~objects.is_difficult
