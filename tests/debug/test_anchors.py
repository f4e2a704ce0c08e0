"""`inspect-anchors`: the anchors, their coverage of the boxes, and suggestions."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rcnn_cli.debug.anchor_coverage import Boxes, cover
from rcnn_cli.model.build import anchor_grid, anchor_rules
from rcnn_cli.model.rpn.targets import label_anchors
from tests.support import FAMILY, demo_config, small_coco, words, write_coco


@given(
    st.sampled_from(["faster", "c4", "retinanet"]),
    st.sampled_from(["detectron", "detectron2", "torchvision"]),
    st.sampled_from([-1, 0, 7]),
    st.integers(0, 999),
)
def test_the_short_list_gives_what_matching_every_anchor_gives(kind, conventions, margin, seed):
    config = demo_config(FAMILY[kind], {"MODEL.CONVENTIONS": conventions, "TRAIN.RPN_STRADDLE_THRESH": margin})
    rng = np.random.default_rng(seed)
    size = rng.integers(30, 200, 2)
    low, sides = rng.uniform(0, size - 3, (12, 2)), np.exp(rng.uniform(0.7, 5.3, (12, 2)))
    corners, canvas = (
        torch.tensor(np.hstack([low, np.minimum(low + sides, size)]).round(seed % 3)).float(),
        -(-size // 32) * 32,
    )
    sizes = torch.tensor(size).float().expand(12, 2)
    coverage = cover(Boxes(np.arange(12), np.zeros(12, int), corners, sizes, np.tile(canvas, (12, 1))), config)
    anchors = anchor_grid(config)(*canvas[::-1].tolist()).boxes
    labels = label_anchors(anchors, corners[None], torch.ones(1, 12, dtype=torch.bool), sizes[:1], anchor_rules(config))
    assert coverage.best_iou.tolist() == labels.matches.gt_iou[0].tolist()
    assert (
        coverage.positives.tolist()
        == torch.bincount(labels.matches.gt_index[labels.trained_positive], minlength=12).tolist()
    )


def test_the_paper_has_261888_anchors(rcnn):
    assert (
        rcnn("inspect-anchors", "--cfg", "e2e_faster_rcnn_R-50-FPN_1x", "TRAIN.MAX_SIZE=1024", "--json").json[
            "total_anchors"
        ]
        == 261_888
    )


def test_a_box_that_no_anchor_reaches_is_named(rcnn):
    Path("a.json").write_text(json.dumps(small_coco([[[34, 34, 32, 32], [0, 0, 2, 2]]], (128, 128))))
    arguments = [
        "inspect-anchors",
        "--cfg",
        "e2e_faster_rcnn_R-50-FPN_1x",
        "--data",
        "a.json",
        "TRAIN.SCALES=128",
        "-o",
        "out",
    ]
    coverage = rcnn(*arguments, "--json").json["coverage"]
    assert [coverage[key] for key in ("boxes", "matched", "unmatched")] == [2, 1, 1]
    assert {level: row["mean_best_iou"] for level, row in coverage["by_level"].items()} == {"P2": 1, "none": 0}
    assert "No anchor learns 1 box: 2 in p1.png" in rcnn(*arguments).out
    assert Path("out/anchors.png").stat().st_size > 5000


@pytest.mark.parametrize("kind", ["faster", "c4", "retinanet"])
def test_applying_a_suggestion_gives_the_promised_figure(kind, rcnn):
    rng = np.random.default_rng(0)
    poles = [np.hstack([rng.uniform(0, 50, (8, 2)), rng.uniform([14, 90], [17, 105], (8, 2))]) for _ in range(20)]
    Path("a.json").write_text(json.dumps(small_coco(poles, (160, 160))))
    arguments = ["inspect-anchors", "--cfg", "demo", "--data", "a.json", "TRAIN.SCALES=160", *words(FAMILY[kind])]
    shown = rcnn(*arguments, "--suggest", "--json").json
    pasted = shlex.split(rcnn(*arguments, "--suggest").out.splitlines()[-1])
    assert (
        rcnn(*arguments, *pasted, "--json").json["coverage"]["matched"]
        == shown["suggestion"]["matched"]
        > shown["coverage"]["matched"] + 10
    )
    assert len(list(shown["suggestion"]["overrides"].values())[1]) <= 3  # one shape of box calls for no more anchors


def test_boxes_are_counted_by_their_shape(rcnn):
    file = write_coco(Path("data"), small_coco([[[0, 0, 80, 20], [0, 30, 10, 20], [20, 30, 15, 30], [50, 30, 20, 20]]]))
    shapes = rcnn("inspect-anchors", "--cfg", "demo", "--data", file, "--json").json["coverage"]["by_shape"]
    assert {name: row["boxes"] for name, row in shapes.items()} == {"over 3 times as wide": 1, "squarish": 1, "tall": 2}
