"""What the box head is taught."""

import math

import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import box_iou, generalized_box_iou_loss

from rcnn_cli.model.build import build_detector
from rcnn_cli.model.roi_heads.targets import roi_targets
from rcnn_cli.structures import Proposals
from tests.support import RECIPE, batch_of, demo_config, random_batch, random_example


def no_proposals(images):
    return Proposals(torch.zeros(images, 1, 4), torch.zeros(images, 1), torch.zeros(images, 1, dtype=torch.bool))


def test_jittered_boxes_lie_around_every_object_and_an_empty_image_gets_none():
    config = demo_config({"TRAIN.JITTERED_BOXES": 200, "TRAIN.BATCH_SIZE_PER_IM": 300, "TRAIN.FG_FRACTION": 1.0})
    batch = batch_of(config, [random_example(config, 0), random_example(config, 1, objects=0)])
    sampled = roi_targets(no_proposals(2), batch, config.TRAIN, config.conventions.offset)
    assert sampled.valid.sum(1).tolist() == [203, 0]
    overlap, nearest = box_iou(sampled.original_rois[0, :203], batch.gt_boxes[0, :3]).max(1)
    assert nearest.bincount().min() > 45  # of 68, give or take 7
    assert 0.4 < overlap.min() < 0.6 < overlap.median() < 0.75
    shifts = sampled.deltas[0, :203]
    assert (shifts.mean(0).abs() < 0.04).all()
    assert shifts[:, 2:].abs().max().item() == pytest.approx(0.3, abs=0.02)


def test_the_box_heads_losses_by_hand():
    """Its deltas are 0, so each box is its RoI, and it gives every RoI odds of 1:3:3:3."""
    config = demo_config(RECIPE)
    model, batch = build_detector(config), random_batch(config)
    for layer in (model.box_head.classes, model.box_head.deltas):
        torch.nn.init.zeros_(layer.weight)
    model.box_head.classes.bias.data[1:] = math.log(3)
    sampled = roi_targets(no_proposals(2), batch, config.TRAIN, config.conventions.offset)
    losses = model.box_head.losses(model.pyramid(batch), sampled, batch)
    rois, objects, count = (
        sampled.original_rois[sampled.labels > 0],
        sampled.gt_boxes[sampled.labels > 0],
        sampled.valid.sum(),
    )
    scores = (2 * box_iou(rois, objects).diag() - 0.8).clamp(max=1)
    assert_close(losses["loss_bbox"], 3 * generalized_box_iou_loss(rois, objects, "sum") / count)
    assert_close(losses["loss_cls"], math.log(10) - math.log(3) * scores.sum() / count)


def test_an_roi_that_learns_no_box_is_scored_by_its_own_classs_box_and_not_the_backgrounds():
    config = demo_config(RECIPE, {"TRAIN.BBOX_THRESH": 0.95})
    model, batch = build_detector(config), random_batch(config)
    before = model.losses(batch)["loss_cls"]
    model.box_head.deltas.bias.data[:4] = 50
    assert model.losses(batch)["loss_cls"] == before
