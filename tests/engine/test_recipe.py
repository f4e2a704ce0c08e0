"""What `finetune` adds to the paper's recipe."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.ops import box_iou, generalized_box_iou_loss

from rcnn_cli.config.merge import build, fit_schedule
from rcnn_cli.config.parse import read_layers
from rcnn_cli.model.build import build_detector
from rcnn_cli.model.losses import class_loss, giou_loss
from rcnn_cli.model.roi_heads.targets import roi_targets
from rcnn_cli.ops.matching import match
from rcnn_cli.runtime.device import Runtime
from rcnn_cli.runtime.distributed import ProcessGroup
from rcnn_cli.structures import Proposals
from rcnn_cli.training.lr_schedule import learning_rate
from rcnn_cli.training.step import Step
from tests.support import CPU, RECIPE, batch_of, demo_config, log_of, random_batch, random_example, words


@given(st.integers(0, 10_000))
def test_the_giou_loss_and_its_gradient_are_torchvisions(seed):
    torch.manual_seed(seed)
    corners, counted = torch.rand(2, 3, 9, 2) * 40, torch.rand(3, 9) < 0.7
    boxes, targets = torch.cat([corners, corners + 1 + torch.rand_like(corners) * 30], -1)
    boxes.requires_grad_()
    losses = giou_loss(boxes, targets, counted), (generalized_box_iou_loss(boxes, targets) * counted).sum(1)
    assert_close(*([loss, *torch.autograd.grad(loss.sum(), boxes)] for loss in losses))


def test_an_unsure_label_shares_its_weight_with_the_background():
    logits, labels, soft_label = torch.randn(1, 3, 3), torch.tensor([[2, 0, 1]]), torch.tensor([[0.75, 0.3, 1]])
    expected = F.cross_entropy(logits[0, :2], torch.tensor([[0.25, 0, 0.75], [1, 0, 0]]), reduction="sum")
    assert_close(class_loss(logits, labels, soft_label, torch.tensor([[True, True, False]])), expected[None])


def no_proposals(images):
    return Proposals(torch.zeros(images, 1, 4), torch.zeros(images, 1), torch.zeros(images, 1, dtype=torch.bool))


def test_jittered_boxes_lie_around_every_object_and_an_empty_image_gets_none():
    config = demo_config({"TRAIN.JITTERED_BOXES": 200, "TRAIN.BATCH_SIZE_PER_IM": 300, "TRAIN.FG_FRACTION": 1.0})
    batch = batch_of(config, [random_example(config, 0), random_example(config, 1, objects=0)])
    sampled = roi_targets(no_proposals(2), batch, config, match)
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
    sampled = roi_targets(no_proposals(2), batch, config, match)
    losses = model.box_head.losses(model.pyramid(batch), sampled)
    rois, objects, count = (
        sampled.original_rois[sampled.labels > 0],
        sampled.gt_boxes[sampled.labels > 0],
        sampled.valid.sum(),
    )
    scores = (2 * box_iou(rois, objects).diag() - 0.8).clamp(max=1)
    assert_close(losses["loss_bbox"], 3 * generalized_box_iou_loss(rois, objects, "sum") / count)
    assert_close(losses["loss_cls"], math.log(10) - math.log(3) * scores.sum() / count)


def test_the_gradient_is_clipped_and_the_body_learns_more_slowly():
    def moves(settings):
        config = demo_config({"SOLVER.WEIGHT_DECAY": 0.0, "SOLVER.BASE_LR": 100.0}, settings)
        step = Step(build_detector(config), Runtime(CPU), ProcessGroup())
        before = step.parameters.flat.clone()
        norm = step.outcome(step(random_batch(config), 0)).gradient_norm
        return norm, step.parameters.views(step.parameters.flat - before)

    norm, whole = moves({"SOLVER.CLIP_NORM": 1000.0})
    same_norm, reduced = moves({"SOLVER.CLIP_NORM": norm / 2, "SOLVER.BODY_LR_FACTOR": 0.25})
    assert same_norm == norm
    for name, share in (
        ("body.res3.0.convs.0.weight", 1 / 8),
        ("fpn.output.p2.weight", 1 / 2),
        ("rpn.conv.bias", 1 / 2),
    ):
        assert (reduced[name].norm() / whole[name].norm()).item() == pytest.approx(share, rel=1e-3)


@pytest.mark.parametrize(
    ("images", "typed", "length"),
    [(20, {}, 400), (100_000, {}, 200_000), (20, {"SOLVER.EPOCHS": 2}, 5), (20, {"SOLVER.MAX_ITER": 7}, 7)],
)
def test_the_length_follows_the_data_above_a_floor_that_yields_to_the_user(images, cli_overrides, length):
    solver = fit_schedule(build(*read_layers("finetune"), cli_overrides), images).SOLVER
    assert (length, math.ceil(length / 10)) == (solver.MAX_ITER, solver.WARM_UP_ITERS)


def test_the_rate_warms_up_holds_and_falls_to_nothing():
    solver = fit_schedule(build(*read_layers("finetune"), {"SOLVER.MAX_ITER": 100}), 1).SOLVER
    shares = [learning_rate(iteration, solver) / solver.BASE_LR for iteration in (0, 10, 40, 70, 99)]
    assert shares == pytest.approx([0.01, 1, 1, 0.5, 1 / 60])


@pytest.mark.parametrize(
    ("has_bf16", "options", "precision"),
    [(True, [], "bf16"), (False, [], "fp32"), (True, ["--precision", "fp32"], "fp32"), (True, ["--plain"], "fp32")],
)
def test_a_cpu_steps_in_bf16_if_it_can_and_scores_in_float32(has_bf16, options, precision, rcnn, quick, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    result = rcnn(*quick, *options, "TRAIN.BF16_ON_CPU=True", "SOLVER.MAX_ITER=2", "--json", "-o", "run").json
    assert result["precision"] == precision
    assert (
        result["metrics"]["highest_score"]
        == rcnn("eval", "run", "--device", "cpu", *options, "--json").json["highest_score"]
    )


def test_the_recipe_resumes_to_the_same_losses(rcnn, quick, tmp_path):
    solver = {"SOLVER.OPTIMIZER": "adamw", "SOLVER.BASE_LR": 3e-4, "SOLVER.BODY_LR_FACTOR": 0.25, "SOLVER.CLIP_NORM": 1}
    steady = {"SOLVER.LR_POLICY": "step", "SOLVER.WARM_UP_ITERS": 0, "TRAIN.BF16_ON_CPU": True}
    arguments = [*quick, *words(RECIPE | solver | steady)]
    rcnn(*arguments, "-o", "whole")
    rcnn(*arguments, "-o", "parts", "SOLVER.MAX_ITER=2")
    assert "--cfg parts/config.yaml" in rcnn(*quick, "-o", "parts", status=2).err
    rcnn("train", "--cfg", "parts/config.yaml", "-o", "parts", "--device", "cpu", "SOLVER.MAX_ITER=4")
    whole, parts = ([line["loss"] for line in log_of(tmp_path / run)] for run in ("whole", "parts"))
    assert whole == parts


def test_an_roi_that_learns_no_box_is_scored_by_its_own_classs_box_and_not_the_backgrounds():
    config = demo_config(RECIPE, {"TRAIN.BBOX_THRESH": 0.95})
    model, batch = build_detector(config), random_batch(config)
    before = model.losses(batch)["loss_cls"]
    model.box_head.deltas.bias.data[:4] = 50
    assert model.losses(batch)["loss_cls"] == before
