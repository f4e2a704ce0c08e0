"""What is in a data set, as the figures and the contact sheet that `rcnn check` gives."""

from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Dataset
from rcnn_cli.data.images.decode import ImageError, read_image
from rcnn_cli.data.segmentation import parse_mask, small_mask
from rcnn_cli.debug.box_sizes import SIZES, size_classes
from rcnn_cli.report.drawing import WHITE, Drawing, Labelled, class_colour, sheet

_ON_SHEET, _SIDE = 16, 400
_MOST_DRAWN = 300  # of one image's objects


def describe_data(dataset: Dataset, config: Config) -> dict[str, Any]:
    objects = dataset.objects
    by_class = np.bincount(objects.labels[~objects.is_crowd], minlength=len(dataset.classes) + 1)[1:]
    with_area = np.flatnonzero(~objects.is_crowd & (objects.boxes_xywh[:, 2:].min(1) > 0))
    by_size = np.bincount(size_classes(dataset, with_area, config), minlength=len(SIZES))
    return {
        "images": len(dataset.images),
        "boxes": int(by_class.sum()),
        "crowd": int(objects.is_crowd.sum()),
        "difficult": int(objects.is_difficult.sum()),
        "keypoints": list(dataset.skeleton.names),
        "classes": list(dataset.classes),
        "boxes_by_class": dict(zip(dataset.classes, by_class.tolist())),
        "boxes_by_size": dict(zip(SIZES, by_size.tolist())),
    }


def contact_sheet(dataset: Dataset) -> Image.Image | None:
    """Draw a grid of images with their boxes.

    Up to half show one class each, rarest first, and the rest are spread evenly over the data set.
    """
    _, first, counts = np.unique(dataset.objects.labels, return_index=True, return_counts=True)
    spread = np.linspace(0, len(dataset.images) - 1, min(_ON_SHEET, len(dataset.images))).astype(int)
    chosen = dict.fromkeys(
        [*dataset.objects.images[first[np.argsort(counts)]][: _ON_SHEET // 2].tolist(), *spread.tolist()]
    )
    panels = []
    for image in sorted(list(chosen)[:_ON_SHEET]):
        with suppress(ImageError):
            panels.append(_annotated(dataset, image))
    return sheet(panels) if panels else None


def _annotated(dataset: Dataset, image: int) -> Image.Image:
    images = dataset.images
    objects = dataset.objects_of(image)
    decoded = read_image(images.paths[image], images.upright[image], _SIDE)
    drawing = Drawing(decoded.image, decoded.size, _SIDE, _SIDE)
    for row in np.flatnonzero(objects.masks.lengths * ~objects.is_crowd)[:_MOST_DRAWN].tolist():
        mask, extent = small_mask(parse_mask(objects.masks.row(row)))
        extent = extent * np.tile(images.box_scales[image], 2)
        drawing.mask(mask > 127, class_colour(objects.labels[row]), extent.tolist())
    for points in objects.keypoints[:_MOST_DRAWN]:
        drawing.skeleton(points[:, :2] * images.box_scales[image], points[:, 2] > 0, dataset.skeleton.lines)
    boxes = images.corners(objects.boxes_xywh, image)
    rows = zip(boxes[:_MOST_DRAWN].tolist(), objects.labels.tolist(), objects.is_crowd)
    drawing.labelled_boxes(
        [
            Labelled(box, label, "crowd", colour=WHITE)
            if is_crowd
            else Labelled(box, label, dataset.classes[label - 1])
            for box, label, is_crowd in rows
        ]
    )
    return drawing.image
