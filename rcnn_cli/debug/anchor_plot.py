"""The shapes of a data set's boxes against those of the anchors."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from rcnn_cli.config.schema import Config
from rcnn_cli.debug.anchor_coverage import Boxes, Coverage
from rcnn_cli.debug.anchor_summary import is_matched
from rcnn_cli.files.atomic import atomic_write
from rcnn_cli.model.anchors import cell_anchors
from rcnn_cli.model.build import anchor_levels, anchor_rules
from rcnn_cli.ops import boxes as box_ops

_MOST_POINTS = 5000  # of each kind


def plot_shapes(path: Path, boxes: Boxes, coverage: Coverage, config: Config) -> None:
    figure = Figure(figsize=(6.4, 6), dpi=110, layout="constrained")
    axes = figure.subplots()
    sides = box_ops.sides(boxes.corners).numpy()
    matched = is_matched(coverage, config)
    has_anchor = coverage.positives > 0
    kinds = {
        f"IoU of {anchor_rules(config).positive_iou:g} or more": (matched & has_anchor, "#2a9d8f"),
        "only its best anchors": (~matched & has_anchor, "#e9a23b"),
        "no anchor": (~has_anchor, "#d62839"),
    }
    for label, (which, colour) in kinds.items():
        shown = np.random.default_rng(0).permutation(sides[which])[:_MOST_POINTS]
        axes.scatter(
            shown[:, 0], shown[:, 1], s=10, c=colour, alpha=0.6, linewidths=0, label=f"{label} ({which.sum():,})"
        )
    anchors = box_ops.sides(torch.cat([cell_anchors(level, config.conventions) for level in anchor_levels(config)]))
    axes.scatter(anchors[:, 0], anchors[:, 1], s=60, c="black", marker="+", label="anchors")
    axes.set(
        xscale="log",
        yscale="log",
        xlabel="width after resizing (px)",
        ylabel="height after resizing (px)",
        title="Boxes and anchors",
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set(major_locator=LogLocator(2), major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    axes.grid(alpha=0.2)
    axes.legend(loc="upper left")
    with atomic_write(path) as partial:
        figure.savefig(partial, format="png")
