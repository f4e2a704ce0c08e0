"""A config's anchors and their coverage of the data, as the figures that `inspect-anchors` gives."""

from typing import Any

import numpy as np

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array, Dataset
from rcnn_cli.debug.anchor_coverage import Boxes, Coverage
from rcnn_cli.debug.box_sizes import SIZES, size_classes
from rcnn_cli.debug.detectron_blobs import field_side
from rcnn_cli.model.anchors import cell_anchors
from rcnn_cli.model.build import anchor_levels, anchor_rules
from rcnn_cli.ops import boxes as box_ops

_SHAPES = {"over 3 times as wide": 0, "wide": 1 / 3, "squarish": 2 / 3, "tall": 3 / 2, "over 3 times as tall": 3}


def describe_anchors(config: Config) -> dict[str, Any]:
    levels = []
    for level in anchor_levels(config):
        cells = cell_anchors(level, config.conventions)
        side = level.map_length(field_side(config))
        levels.append(
            {
                "level": level.number,
                "stride": level.stride,
                "sizes": list(level.sizes),
                "ratios": list(level.ratios),
                "field_size": side,
                "anchors": side * side * len(cells),
                "cell_anchors": box_ops.native_corners(cells, config.conventions.offset).tolist(),
            }
        )
    return {"total_anchors": sum(level["anchors"] for level in levels), "levels": levels}


def is_matched(coverage: Coverage, config: Config) -> Array:
    return coverage.best_iou >= np.float32(anchor_rules(config).positive_iou)


def describe_coverage(dataset: Dataset, boxes: Boxes, coverage: Coverage, config: Config) -> dict[str, Any]:
    matched = is_matched(coverage, config)
    unmatched = coverage.positives == 0

    def figures(which: Array) -> dict[str, Any]:
        return {
            "boxes": int(which.sum()),
            "matched": int(matched[which].sum()),
            "unmatched": int(unmatched[which].sum()),
            "mean_best_iou": float(coverage.best_iou[which].mean()) if which.any() else None,
            "mean_positives": float(coverage.positives[which].mean()) if which.any() else None,
        }

    def by(names: list[str], places: Array) -> dict[str, Any]:
        return {names[place]: figures(places == place) for place in np.unique(places)}

    width, height = box_ops.sides(boxes.corners).numpy().T
    objects = dataset.objects[boxes.rows]
    levels = [f"P{level.number}" if level.number else "the one" for level in anchor_levels(config)]
    return figures(np.ones_like(matched)) | {
        "threshold": anchor_rules(config).positive_iou,
        "by_class": by(list(dataset.classes), objects.labels - 1),
        "by_size": by(list(SIZES), size_classes(dataset, boxes.rows, config)),
        "by_shape": by(list(_SHAPES), np.digitize(height / width, list(_SHAPES.values())) - 1),
        "by_level": by([*levels, "none"], coverage.levels % (len(levels) + 1)),
        "unmatched_boxes": each_box(
            dataset, boxes.some(unmatched), Coverage(*(column[unmatched] for column in coverage))
        ),
    }


def each_box(dataset: Dataset, boxes: Boxes, coverage: Coverage) -> list[dict[str, Any]]:
    objects = dataset.objects[boxes.rows]
    columns = {
        "annotation": objects.ids.tolist(),
        "file_name": dataset.images.names[boxes.images].tolist(),
        "class": [dataset.classes[label - 1] for label in objects.labels.tolist()],
        "resized": box_ops.sides(boxes.corners).double().round(decimals=2).tolist(),
        "best_iou": coverage.best_iou.tolist(),
        "positives": coverage.positives.tolist(),
    }
    return [dict(zip(columns, row)) for row in zip(*columns.values())]
