"""The steps between the network's layers, against arrays that Detectron produced."""

import json

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.formats.coco import read_coco
from rcnn_cli.data.formats.coco_results import encode_results
from rcnn_cli.data.loading.examples import Example
from rcnn_cli.data.loading.transforms import Transform
from rcnn_cli.debug.detectron_blobs import head_blobs
from rcnn_cli.inference.results import as_results
from rcnn_cli.model.build import anchor_grid, anchor_levels, build_detector, proposal_rules
from rcnn_cli.model.layers import by_anchor
from rcnn_cli.model.roi_heads.postprocess import select_detections
from rcnn_cli.model.roi_heads.targets import roi_targets
from rcnn_cli.model.rpn.proposals import select_proposals
from rcnn_cli.structures import Proposals
from tests.support import Golden, batch_of, golden_names, needs_shared, small_coco, write_coco

pytestmark = needs_shared


def blank(size, scale, original_size=None, **truth):
    size, scale = np.array(size, int), np.full(2, scale)
    to = Transform(size / scale if original_size is None else original_size, size, scale)
    return Example(np.zeros((size[1], size[0], 3), np.uint8), True, to, **truth)


@pytest.mark.parametrize("name", golden_names("ops", "proposals_*"))
def test_proposals(name):
    case = Golden(name)
    config, training = case.config({"TRAIN.IMS_PER_BATCH": len(case["im_info"])}), bool(case["training"])
    levels = anchor_levels(config)
    scores, deltas = ([case.tensor(part + level.suffix) for level in levels] for part in ("scores", "deltas"))
    predicted = torch.cat([by_anchor(scores, 1).double().logit().float(), by_anchor(deltas, 4)], 2)
    canvas = [max(side * levels[0].stride, 1) for side in scores[0].shape[2:]]
    batch = batch_of(config, [blank((width, height), scale) for height, width, scale in case["im_info"]], canvas[::-1])
    limits = config.TRAIN if training else config.TEST
    rois, probs = ("rpn_rois", "rpn_roi_probs") if config.FPN.FPN_ON else ("rois", "roi_probs")
    rois, probs = (torch.cat([case.tensor(part + level.suffix) for level in levels]) for part in (rois, probs))
    share = limits.RPN_POST_NMS_TOP_N // (2 if training and config.FPN.FPN_ON else 1)
    for image, (height, width, _) in enumerate(case["im_info"].astype(int)):
        alone = batch.rows(image, image + 1)
        if not training:  # im_info is then the canvas
            alone = alone._replace(pixels=alone.pixels[:, :, :height, :width])
        boxes, _, valid = select_proposals(
            predicted[image, None], anchor_grid(config)(*canvas), alone, proposal_rules(config, training)
        )
        own = rois[:, 0] == image
        best = rois[own][probs[own, 0].argsort(descending=True)[:share], 1:]
        assert_close(boxes[valid], best + torch.tensor([0, 0, 1, 1]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", golden_names("fast_rcnn", "e2e_*"))
def test_roi_targets(name):
    case = Golden(name)
    config, (height, width, scale) = case.config({"TRAIN.BATCH_SIZE_PER_IM": 4000}), case["im_info"][0]
    is_object = (case["gt_classes"] > 0) & ~case["is_crowd"]
    truth = {"gt_boxes": case.boxes("boxes").numpy()[is_object], "gt_labels": case["gt_classes"][is_object].astype(int)}
    batch, rois = batch_of(config, [blank((width, height), scale, **truth)]), case.boxes("rpn_rois", slice(1, 5))[None]
    proposals = Proposals(rois, torch.ones(rois.shape[:2]), torch.ones(rois.shape[:2], dtype=torch.bool))
    blobs = head_blobs(roi_targets(proposals, batch, config.TRAIN, config.conventions.offset), None, None, config)
    fixed = {
        key: case[f"fixed_{key}" if f"fixed_{key}" in case else key]
        for key in ("is_fg", "is_bg", "max_classes", "bbox_targets")
    }
    used = fixed["is_fg"] | fixed["is_bg"]
    expected = np.column_stack(
        [case["boxes"] * scale, fixed["max_classes"] * fixed["is_fg"], fixed["bbox_targets"][:, 1:]]
    )[used]
    ours = np.column_stack(
        [blobs["rois"][:, 1:], blobs["labels_int32"], blobs["bbox_targets"].reshape(len(expected), -1, 4).sum(1)]
    )
    nearest = np.abs(ours[:, None, :4] - expected[:, :4]).sum(2).argmin(0)
    np.testing.assert_allclose(ours[nearest, :5], expected[:, :5], atol=1e-3)
    np.testing.assert_allclose(ours[nearest, 5:], expected[:, 5:], atol=1e-4)


def assert_detections(found, case, limit):
    rows = torch.cat([found.boxes[0], found.scores[0, :, None], found.labels[0, :, None]], 1)[found.valid[0]]
    expected = case.tensor("detections").float() + torch.tensor([0, 0, 1, 1, 0, 0])
    assert len(rows) == min(limit, len(expected))  # Detectron lets ties at the cut exceed it
    assert_close(rows[:, 4], expected[:, 4].sort(descending=True).values[:limit], atol=1e-5, rtol=0)
    assert (rows[:, None] - expected).abs().amax(2).amin(1).max() < 1e-3


@pytest.mark.parametrize("name", [name for name in golden_names("ops", "detections_*") if "retina" not in name])
def test_detections(name, tmp_path):
    case = Golden(name)
    config, original_size = case.config(), case["image_hw"][::-1]
    batch = batch_of(config, [blank((32, 32), case["im_scale"], original_size)])
    head = build_detector(config, initialise=False).box_head
    rois, deltas = case.boxes("rois", slice(1, 5))[None], case.tensor("bbox_pred").view(1, len(case["rois"]), -1, 4)
    boxes = head.decode_boxes(rois, deltas, batch)
    assert_close(
        boxes[0], case.tensor("pred_boxes").view(-1, 5, 4)[:, 1:] + torch.tensor([0, 0, 1, 1]), atol=1e-3, rtol=0
    )
    found = select_detections(
        boxes.transpose(1, 2),
        case.tensor("cls_prob").T[None, 1:],
        config.TEST.SCORE_THRESH,
        config.TEST,
        config.conventions,
    )
    assert_detections(found, case, config.TEST.DETECTIONS_PER_IM)

    coco = small_coco([[]], original_size.tolist())
    coco["images"][0]["id"] = int(case["image_id"])
    coco["categories"] = [{"id": int(id), "name": f"c{id}"} for id in case["class_to_category_id"][1:]]
    dataset = read_coco(write_coco(tmp_path, coco), Findings())
    results = as_results(found.by_image()[0], 0, original_size, np.ones(2), config)
    written = json.loads(encode_results(results, dataset))
    ours, theirs = (
        np.array([[row["image_id"], row["category_id"], row["score"], *row["bbox"]] for row in rows])
        for rows in (written, json.loads(str(case["coco_results"])))
    )
    assert np.abs(ours[:, None] - theirs).max(2).min(1).max() < 1e-3


def test_retinanet_detections():
    case = Golden("ops/detections_retinanet")
    config, original_size = case.config(), case["image_hw"][::-1]
    scores, deltas = (
        [case.tensor(f"retnet_{part}_fpn{level}") for level in range(3, 8)] for part in ("cls_prob", "bbox_pred")
    )
    batch = batch_of(config, [blank([8 * side for side in scores[0].shape[:1:-1]], case["im_scale"], original_size)])
    model = build_detector(config, initialise=False)
    found = model.select(by_anchor(scores, 4).logit(), by_anchor(deltas, 4)[:, :, None], batch)
    assert_detections(found, case, config.TEST.DETECTIONS_PER_IM)
