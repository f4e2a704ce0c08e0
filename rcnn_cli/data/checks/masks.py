"""Finding the masks that cannot be used, or that lie off their boxes."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
from hotcoco import mask as rle_ops

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.dataset import Array, Dataset, Ragged
from rcnn_cli.data.segmentation import UNREADABLE, Rle, as_rle, extent_xywh, fits, parse_mask

_MARGIN = 2  # pixels by which a mask may extend beyond its box


def check_masks(dataset: Dataset, findings: Findings) -> Dataset:
    """Report faulty masks, and return `dataset` with an empty mask in place of each unusable one."""
    objects, name = dataset.objects, dataset.source
    image_sizes = dataset.images.mask_sizes.tolist()
    extents = np.array(
        [
            _usable_extent(objects.masks.row(row), image_sizes[image])
            for row, image in enumerate(objects.images.tolist())
        ]
    ).reshape(-1, 4)
    is_fraction = (extents[:, :2] + extents[:, 2:] <= 1.01).all(1) & (objects.boxes_xywh[:, 2:] > _MARGIN).any(1)
    what = "whose `segmentation` is in fractions of the picture, beside a `bbox` in pixels"
    findings.group("warning", name, objects.ids[is_fraction], "annotation", what, "Give it in pixels.")
    usable = np.isfinite(extents).all(1) & ~is_fraction
    lacking = objects.ids[~usable & ~objects.is_crowd]
    if len(lacking) and len(lacking) == (~objects.is_crowd).sum():
        message = "MODEL.MASK_ON needs masks, and no annotation has a usable `segmentation`. Give MODEL.MASK_ON False."
        findings.add("error", name, message)
    else:
        findings.group(
            "warning", name, lacking, "annotation", "with no usable `segmentation`", "Only their boxes count."
        )
    astray = objects.ids[usable & ~objects.is_crowd & _lie_off(extents, objects.boxes_xywh)]
    fix = "One of the two is wrong: look at the pictures of `rcnn check MODEL.MASK_ON True`."
    findings.group("warning", name, astray, "annotation", "whose mask (`segmentation`) lies off its `bbox`", fix)
    masks = Ragged(objects.masks.values, objects.masks.spans * usable[:, None])
    return replace(dataset, objects=replace(objects, masks=masks))


def _lie_off(extents: Array, boxes: Array) -> Array:
    """Return True for each mask whose bounding box lies less than half inside its annotated box.

    This is not an IoU, because the annotated box may be far larger, as around an occluded object.
    """
    low = np.maximum(extents[:, :2], boxes[:, :2] - _MARGIN)
    high = np.minimum(extents[:, :2] + extents[:, 2:], boxes[:, :2] + boxes[:, 2:] + _MARGIN)
    return np.asarray((high - low).clip(min=0).prod(1) < extents[:, 2:].prod(1) / 2)


def _usable_extent(written: Array, image_size: list[int]) -> list[float]:
    """Return the xywh bounding box of a mask given as JSON bytes, or four NaNs if the mask cannot be used."""
    with suppress(*UNREADABLE):
        mask = parse_mask(written)
        if fits(mask, image_size) and (not isinstance(mask, Rle) or rle_ops.area(as_rle(mask, *image_size)) > 0):
            return extent_xywh(mask)
    return [math.nan] * 4
