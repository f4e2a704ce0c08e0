"""Detectron's average recall of proposals. Unlike COCO's AR, it ignores classes, and pairs by IoU, not score."""

import numpy as np

from rcnn_cli.data.checks.boxes import clipped
from rcnn_cli.data.corners import iou
from rcnn_cli.data.dataset import Array, Dataset, Ragged
from rcnn_cli.data.formats.proposals import tidy
from rcnn_cli.metrics.coco import Figures

THRESHOLDS = np.arange(0.5, 0.95 + 1e-5, 0.05)
_SIZES = {"": (0, 1e10), "s": (0, 32**2), "m": (32**2, 96**2), "l": (96**2, 1e10)}


def proposal_recall(dataset: Dataset, proposals: Ragged, offset: int, limits: tuple[int, ...] = (100, 1000)) -> Figures:
    """`AR100`, `ARs100` and so on, for `proposals` in each image's own pixels, best first."""
    objects, images = dataset.objects, dataset.images
    boxes = images.corners(clipped(dataset), objects.images)
    usable = (
        ~objects.is_crowd & ~objects.is_ignored & (boxes[:, 2:] - boxes[:, :2] > offset).all(1) & (objects.areas > 0)
    )
    covered: dict[str, list[float]] = {f"AR{size}{limit}": [] for limit in limits for size in _SIZES}
    for image in range(len(images)):
        rows = np.arange(*np.searchsorted(objects.images, [image, image + 1]))
        rows = rows[usable[rows]]
        offered = tidy(proposals.row(image), images.sizes[image], offset)
        overlaps = iou(boxes[rows, None].astype(np.float32), offered)
        for size, (low, high) in _SIZES.items():
            in_range = (objects.areas[rows] >= low) & (objects.areas[rows] <= high)
            for limit in limits:
                covered[f"AR{size}{limit}"] += _pair_off(overlaps[in_range, :limit])
    return {
        name: float((np.array(ious)[:, None] >= THRESHOLDS).mean()) if ious else None for name, ious in covered.items()
    }


def _pair_off(overlaps: Array) -> list[float]:
    """Match objects to proposals greedily, highest IoU first. Return each object's IoU, or 0 if it is under 0.5."""
    objects, proposals = np.nonzero(overlaps >= THRESHOLDS[0])
    ious, taken = [0.0] * len(overlaps), set()
    for pair in np.argsort(-overlaps[objects, proposals], kind="stable"):
        if not ious[objects[pair]] and proposals[pair] not in taken:
            ious[objects[pair]] = overlaps[objects[pair], proposals[pair]]
            taken.add(proposals[pair])
    return ious
