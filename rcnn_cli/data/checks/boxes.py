"""Checks of bounding boxes: reject a file in the wrong box format, and drop boxes that a model cannot learn from."""

from dataclasses import replace

import numpy as np

from rcnn_cli.config.schema import Config
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.dataset import Array, Dataset

MAX_BOXES = 20_000  # per image
BOX_FORMAT = "COCO's bbox is [left, top, width, height] in pixels. Convert them."
CORNERS = "every bbox looks like two corners (xyxy)."


def check_boxes(dataset: Dataset, findings: Findings) -> Dataset:
    """Run the checks that training and scoring share. Return `dataset` without its non-numeric boxes."""
    name = dataset.source
    numeric = np.abs(dataset.objects.boxes_xywh).max(1) < 1e15
    findings.group(
        "warning", name, dataset.objects.ids[~numeric], "annotation", "whose `bbox` is not four numbers", "Left out."
    )
    dataset = dataset.with_objects(numeric)
    crammed = dataset.images.names[dataset.object_counts() > MAX_BOXES]
    findings.group("error", name, crammed, "image", f"with over {MAX_BOXES:,} boxes", "Cut them into tiles.")
    boxes, image_sizes = dataset.objects.boxes_xywh, dataset.images.annotated_sizes[dataset.objects.images]
    if len(boxes) and (mistake := format_mistake(boxes, dataset.objects.areas, image_sizes)):
        findings.add("error", name, f"{mistake} {BOX_FORMAT}")
    elif len(boxes) >= 8 and (share := _overflows(boxes, image_sizes, 0.05).mean()) > 0.25:
        findings.add(
            "warning",
            name,
            f"{share:.0%} of its boxes run well past the border. Are they corners (xyxy), "
            "or centres and sizes? COCO's bbox is [left, top, width, height].",
        )
    return dataset


def _overflows(boxes: Array, image_sizes: Array, allowance: float) -> Array:
    return np.asarray(((boxes[:, :2] + boxes[:, 2:] > image_sizes * (1 + allowance) + 1) & (image_sizes > 0)).any(1))


def format_mistake(boxes: Array, areas: Array, image_sizes: Array) -> str | None:
    """Return a message naming the format that `boxes` seem to have, or None if they can be COCO's xywh.

    `image_sizes` [N, 2] is the width and height of each box's image.
    """
    first, second = boxes[:, :2], boxes[:, 2:]
    if (boxes <= 1.5).all() and (second < 1).any():
        return "every bbox looks normalised, in fractions of the image's size."
    if not ((second >= first) & ((second <= image_sizes * 1.02 + 1) | (image_sizes == 0))).all():
        return None
    fits_corners = np.isclose(areas, (second - first).prod(1), rtol=0.02)
    fits_sides = np.isclose(areas, second.prod(1), rtol=0.02)
    if _overflows(boxes, image_sizes, 0).mean() > 0.25 or (fits_corners & ~fits_sides).mean() > 0.5:
        return CORNERS
    return None


def for_scoring(dataset: Dataset, findings: Findings) -> Dataset:
    """Warn of boxes that no model can find. They stay, so that the score is the one that pycocotools gives."""
    objects, name = dataset.objects, dataset.source
    sides = np.where(dataset.images.sizes[objects.images] > 0, clipped(dataset)[:, 2:], objects.boxes_xywh[:, 2:])
    unfindable = {
        "with no extent on the picture": sides.min(1) <= 0,
        "the exact duplicate of another": _repeats(
            np.column_stack([objects.images, objects.labels, objects.is_crowd, objects.boxes_xywh])
        ),
        "marked `ignore`, which COCO's scores do not heed": objects.is_ignored,
    }
    for reason, marked in unfindable.items():
        findings.group(
            "warning", name, objects.ids[marked & ~objects.is_crowd], "box", reason, "Scored as objects to find."
        )
    without_area = objects.ids[(objects.areas == 0) & (sides.min(1) > 0)]
    findings.group("warning", name, without_area, "box", "whose `area` is 0", "Scored as small objects.")
    if not len(objects):
        findings.add("note", name, "it has no annotations, so there are no scores.")
    is_unknown = objects.areas < 0
    areas = np.where(is_unknown, np.abs(objects.boxes_xywh[:, 2:].prod(1)), objects.areas)
    return replace(dataset, objects=replace(objects, areas=areas))


def scoring_limit(dataset: Dataset, config: Config) -> int:
    """The most detections that count for an image and class. With tiles, the config's limit is that of one tile."""
    most = 2 * int(dataset.object_counts().max(initial=0)) if config.is_tiled else 0
    return max(config.TEST.DETECTIONS_PER_IM, most)


def warn_of_detection_limit(dataset: Dataset, limit: int, findings: Findings) -> None:
    counts = dataset.without_crowds().object_counts()
    what = f"with more objects than TEST.DETECTIONS_PER_IM ({limit})"
    fix = f"Raise it above {counts.max(initial=0)} to find them all."
    findings.group("warning", dataset.source, dataset.images.names[counts > limit], "image", what, fix)


def with_learnable_objects(dataset: Dataset, config: Config, findings: Findings) -> Dataset:
    """Drop the boxes that cannot be trained on, and clip the rest. Crowd regions and all images are kept."""
    dataset = dataset.with_objects(~_unusable(dataset, config, findings))
    objects, name = dataset.objects, dataset.source
    inside = clipped(dataset)
    crossing = (objects.boxes_xywh[:, 2:] - inside[:, 2:] > 0.5).any(1)
    findings.group("note", name, objects.ids[crossing], "box", "crossing the border", "Clipped to the picture.")
    return replace(dataset, objects=replace(objects, boxes_xywh=inside))


def for_training(dataset: Dataset, config: Config, findings: Findings) -> Dataset:
    """Return `dataset` with only the objects and images that training should use."""
    dataset = with_learnable_objects(dataset, config, findings)
    name, names = dataset.source, dataset.images.names
    had_objects = dataset.images.is_annotated
    has_targets = dataset.without_crowds().object_counts() > 0
    findings.group(
        "warning", name, names[had_objects & ~has_targets], "image", "left with no usable box", "Not trained on."
    )
    keep_empty = config.TRAIN.KEEP_EMPTY
    outcome = (
        "Kept as examples of background."
        if keep_empty
        else "Not trained on; TRAIN.KEEP_EMPTY keeps them as background."
    )
    findings.group("note", name, names[~had_objects], "image", "with no annotations", outcome)
    if config.MODEL.KEYPOINTS_ON and not keep_empty:
        has_points = dataset.with_objects(dataset.objects.keypoints[..., 2].any(1)).object_counts() > 0
        findings.group("note", name, names[has_targets & ~has_points], "image", "with no keypoints", "Not trained on.")
        has_targets &= has_points
    return dataset.with_images(has_targets | (~had_objects & keep_empty))


def clipped(dataset: Dataset) -> Array:
    boxes = dataset.objects.boxes_xywh
    image_sizes = dataset.images.annotated_sizes[dataset.objects.images]
    low = boxes[:, :2].clip(0, image_sizes)
    high = (boxes[:, :2] + boxes[:, 2:]).clip(0, image_sizes)
    return np.concatenate([low, high - low], 1)


def _unusable(dataset: Dataset, config: Config, findings: Findings) -> Array:
    objects, conventions = dataset.objects, config.conventions
    least_area = config.TRAIN.GT_MIN_AREA
    sides = clipped(dataset)[:, 2:]
    reasons = {
        "with no width or height": (objects.boxes_xywh[:, 2:] < 1e-2).any(1),
        "outside the picture": (sides < 1e-2).any(1),
        "a pixel or less across, which Detectron's conventions cannot hold": sides.min(1) <= conventions.offset + 1e-9,
        "marked `ignore`": objects.is_ignored,
        "whose `area` is not above 0": (objects.areas <= 0) & conventions.needs_area,
        "whose `area` is under TRAIN.GT_MIN_AREA": (objects.areas < least_area) & (least_area > 0),
    }
    unusable = np.zeros(len(objects), bool)
    for reason, marked in reasons.items():
        findings.group("warning", dataset.source, objects.ids[marked & ~unusable], "box", reason, "Not trained on.")
        unusable |= marked
    rows = np.column_stack([objects.images, objects.labels, objects.is_crowd, unusable, objects.boxes_xywh])
    repeats = _repeats(rows) & ~unusable
    findings.group(
        "warning", dataset.source, objects.ids[repeats], "box", "the exact duplicate of another", "Not trained on."
    )
    return unusable | repeats


def _repeats(rows: Array) -> Array:
    """Return a mask of the rows that equal an earlier row. For speed, only rows with equal checksums are compared."""
    sums = rows[:, 0] * 1e5 + (rows[:, 1:] * np.sqrt(np.arange(2, rows.shape[1] + 1))).sum(1)
    _, which, counts = np.unique(sums, return_inverse=True, return_counts=True)
    repeats: Array = counts[which] > 1
    suspects = np.flatnonzero(repeats)
    repeats[suspects[np.unique(rows[suspects], axis=0, return_index=True)[1]]] = False
    return repeats
