"""Which detections overlap which objects. Most pairs do not, so the few that do are kept as a list."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from hotcoco import mask as rle_ops

from rcnn_cli.data.dataset import Array, Dataset, Table
from rcnn_cli.data.formats.coco_results import Results
from rcnn_cli.data.groups import rows_by
from rcnn_cli.metrics.coco import Task, true_masks

MATCH, NEAR_MISS = 0.5, 0.1  # the IoUs from which a detection is on an object, and near one
MOST_PAIRS = 4_000_000  # detection-object pairs whose IoU is held in memory at once
_STRIP = 128  # detections


@dataclass(frozen=True)
class Overlaps(Table):
    detections: Array  # rows of the results
    objects: Array  # rows of the data set's objects
    ious: Array  # with a crowd, the share of the detection that lies in it
    same_class: Array


def overlaps(dataset: Dataset, results: Results, task: Task) -> Overlaps:
    """Return the pairs of a detection and an object of one image whose IoU is `NEAR_MISS` or more."""
    objects = dataset.objects
    truth: Any = np.array(true_masks(dataset)) if task == "segm" else objects.boxes_xywh
    found: Any = np.array(results.rles(dataset.images.annotated_sizes)) if task == "segm" else results.boxes_xywh
    parts = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for detected, labelled in zip(*(rows_by(table.images, len(dataset.images)) for table in (results, objects))):
        for some, near in _neighbourhoods(detected, labelled, found, truth, task):
            sides = [each.tolist() if task == "segm" else each for each in (found[some], truth[near])]
            ious = np.asarray(rle_ops.iou(sides[0], sides[1], objects.is_crowd[near].astype(int).tolist()))
            rows, columns = np.nonzero(ious >= NEAR_MISS)
            parts.append((some[rows], near[columns], ious[rows, columns]))
    detections, partners, ious = map(np.concatenate, zip(*parts))
    return Overlaps(detections, partners, ious, results.labels[detections] == objects.labels[partners])


def _neighbourhoods(
    detections: Array, objects: Array, found: Array, truth: Array, task: Task
) -> Iterator[tuple[Array, Array]]:
    """Yield one image's `detections` and `objects`. A crowded image goes strip by strip, with the objects in reach."""
    if len(detections) * len(objects) <= MOST_PAIRS:
        yield from [(detections, objects)] if len(detections) and len(objects) else []
        return
    ours, theirs = (
        np.asarray(rle_ops.toBbox(each.tolist())) if task == "segm" else each
        for each in (found[detections], truth[objects])
    )
    for strip in np.array_split(np.argsort(ours[:, 0]), -(-len(detections) // _STRIP)):
        left, right = ours[strip, 0].min(), (ours[strip, 0] + ours[strip, 2]).max()
        if len(near := objects[(theirs[:, 0] <= right) & (theirs[:, 0] + theirs[:, 2] >= left)]):
            yield detections[strip], near
