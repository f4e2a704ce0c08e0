"""Repairs to COCO annotations: fields that CVAT uses in its own way, and boxes that are missing beside a mask."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.dataset import Objects
from rcnn_cli.data.segmentation import UNREADABLE, Polygons, Rle, extent_xywh, parse_mask


class _Attributes(msgspec.Struct, gc=False):
    occluded: Any = None  # CVAT gives every shape this one
    rotation: Any = None
    is_crowd: Any = None  # present only if the user defined such an attribute
    iscrowd: Any = None


def with_cvat_meanings(
    objects: Objects, attributes: Sequence[Raw], masks: Sequence[Raw], source: str, findings: Findings
) -> Objects:
    """Correct two quirks of CVAT's exports.

    CVAT sets `iscrowd` on every run-length mask, so that flag is cleared. It writes a rotated box as it was before the
    rotation, so that is replaced by the axis-aligned box around the rotated one.
    """
    is_brushed, degrees = np.zeros(len(objects), bool), np.zeros(len(objects))
    for row, written in enumerate(attributes):
        if not written:
            continue
        with suppress(*UNREADABLE):
            stated = msgspec.json.decode(written, type=_Attributes)
            is_marked = any(str(flag).lower() in ("true", "1") for flag in (stated.is_crowd, stated.iscrowd))
            if objects.is_crowd[row] and stated.occluded is not None and not is_marked:
                is_brushed[row] = isinstance(_mask(masks[row]), Rle)
            # A rotated ellipse also has a `rotation`, but it comes with a mask, and its box is already right.
            if stated.rotation and math.isfinite(angle := float(stated.rotation)) and not _mask(masks[row]):
                degrees[row] = angle % 180
    what = "marked `iscrowd` only because CVAT's brush drew it"
    findings.group("note", source, objects.ids[is_brushed], "annotation", what, "Taken as single objects.")
    turned = degrees != 0
    findings.group(
        "note", source, objects.ids[turned], "box", "with a `rotation`", "The upright box around it is used."
    )
    boxes = objects.boxes_xywh.copy()
    sides, radians = boxes[turned, 2:], np.radians(degrees[turned, None])
    around = (sides * np.abs(np.cos(radians)) + sides[:, ::-1] * np.sin(radians)).round(6)
    boxes[turned] = np.hstack([boxes[turned, :2] + (sides - around) / 2, around])
    return replace(objects, boxes_xywh=boxes, is_crowd=objects.is_crowd & ~is_brushed)


def boxes_from_masks(objects: Objects, masks: Sequence[Raw], source: str, findings: Findings) -> Objects:
    """Use the mask's bounding box wherever `bbox` is missing or all zeros."""
    boxes, taken = objects.boxes_xywh.copy(), []
    for row in np.flatnonzero(np.isnan(boxes).any(1) | (boxes == 0).all(1)).tolist():
        with suppress(*UNREADABLE):
            if (mask := _mask(masks[row])) and any(extent := extent_xywh(mask)):
                boxes[row] = extent
                taken.append(objects.ids[row])
    findings.group("note", source, taken, "annotation", "with a mask and no `bbox`", "The mask's extent is used.")
    return replace(objects, boxes_xywh=boxes)


def _mask(written: Raw) -> Polygons | Rle:
    return parse_mask(bytes(written))
