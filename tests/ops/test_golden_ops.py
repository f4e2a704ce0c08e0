"""Against arrays that Detectron produced."""

import json

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rcnn_cli.config.conventions import CONVENTIONS
from rcnn_cli.config.schema import BoxVoteConfig, SoftNmsConfig
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.masks import paste_mask
from rcnn_cli.ops.nms import nms, suppression_limit
from rcnn_cli.ops.roi_align import roi_levels
from rcnn_cli.ops.soft_nms import soft_nms, vote
from tests.support import Golden, needs_shared

pytestmark = needs_shared
DETECTRON = CONVENTIONS["detectron"]


def test_box_coding():
    case = Golden("ops/box_coding")
    boxes, size = case.boxes("boxes"), case.tensor("image_hw").flip(0).float()
    for row, weights in enumerate(case.tensor("weights").float()):
        encoded = box_ops.encode(boxes, case.boxes("gt_boxes")) * weights
        assert_close(encoded, case.tensor("encoded")[row].float(), atol=1e-4, rtol=1e-5)
        deltas = case.tensor("deltas").view(len(boxes), -1, 4) / weights
        decoded = box_ops.decode(boxes[:, None], deltas, case.config().BBOX_XFORM_CLIP)
        for name, ours in (("decoded", decoded), ("decoded_clipped", box_ops.clip(decoded, size, 1))):
            assert_close(
                box_ops.native_corners(ours, 1).flatten(1), case.tensor(name)[row].float(), atol=1e-3, rtol=1e-6
            )


def test_iou():
    case = Golden("ops/iou")
    assert_close(box_ops.iou(case.boxes("boxes")[:, None], case.boxes("query_boxes")), case.tensor("iou").float())


def test_nms_suppresses_at_the_threshold_itself():
    case = Golden("ops/nms")
    trials = [("dets", threshold, f"keep_{index}") for index, threshold in enumerate(case["thresholds"])]
    for name, threshold, kept in [*trials, ("edge_dets", case["edge_threshold"], "edge_keep")]:
        order = case.tensor(name)[:, 4].argsort(descending=True)
        limit = suppression_limit(float(threshold), DETECTRON)
        keep = nms(case.boxes(name)[order], torch.ones(len(order), dtype=torch.bool), limit)
        assert sorted(order[keep].tolist()) == case[kept].tolist()


def test_fpn_levels():
    case = Golden("ops/fpn_levels")
    assert roi_levels(case.boxes("boxes"), case.config().FPN).tolist() == case["levels"].tolist()


def test_soft_nms():
    case = Golden("ops/soft_nms")
    for index, given in enumerate(json.loads(str(case["params"]))):
        options = SoftNmsConfig(True, given["method"], given["sigma"])
        boxes, scores = case.boxes("dets"), case.tensor("dets")[:, 4]
        picks, scores = soft_nms(boxes, scores, len(boxes), options, given["overlap_thresh"], given["score_thresh"])
        assert picks[scores > 0].tolist() == case[f"keep_{index}"].tolist()
        assert_close(scores[scores > 0], case.tensor(f"dets_{index}")[:, 4])


def test_box_voting():
    case = Golden("ops/box_voting")
    for index, given in enumerate(json.loads(str(case["params"]))):
        options = BoxVoteConfig(True, given["thresh"], given["scoring_method"], given["beta"])
        top, every = ((case.boxes(name), case.tensor(name)[:, 4]) for name in ("top_dets", "all_dets"))
        boxes, scores = vote(*top, *every, options)
        assert_close(boxes, case.boxes(f"voted_{index}"), atol=1e-3, rtol=0)
        assert_close(scores, case.tensor(f"voted_{index}")[:, 4])


@pytest.mark.parametrize("index", range(4))
def test_pasted_masks(index):
    case = Golden("mask/paste")
    height, width = case["image_hw"].tolist()
    left, top, patch = paste_mask(
        case.tensor("soft_masks")[index], case.boxes("boxes")[index], width, height, DETECTRON
    )
    whole = np.zeros((height, width), bool)
    whole[top : top + patch.shape[0], left : left + patch.shape[1]] = patch > 0.5
    np.testing.assert_array_equal(whole, case["masks"][index])
