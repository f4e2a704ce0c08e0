"""What must hold of every kind of model."""

import json
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from rcnn_cli.config.merge import build
from rcnn_cli.config.parse import read_layers, shipped_configs
from rcnn_cli.model.build import anchor_rules, build_detector
from rcnn_cli.model.layers import Conv
from rcnn_cli.model.rpn.targets import rpn_targets
from rcnn_cli.ops.fast import conv_winograd
from rcnn_cli.runtime.device import Runtime
from rcnn_cli.runtime.distributed import ProcessGroup
from rcnn_cli.runtime.fast_paths import kernels_with
from rcnn_cli.structures import map_tensors
from rcnn_cli.training.step import Step
from tests.support import (
    CPU,
    FAMILY,
    GOLDEN,
    batch_of,
    demo_config,
    needs_shared,
    random_batch,
    random_example,
    slow_but,
)

META = torch.device("meta")
kinds = pytest.mark.parametrize("kind", FAMILY)


class NoWaiting(TorchDispatchMode):
    """Fails on what would make a GPU wait for the host, or the host for it, and that `meta` tensors let pass."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [each for each in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        assert all(tensor.is_meta or tensor.ndim == 0 for tensor in tensors), f"{func} takes a tensor of the host's"
        assert "lift_fresh" not in str(func), "a tensor is made from a Python value"
        if "index" in str(func):
            assert all(tensor.dtype != torch.bool for tensor in tensors[1:]), f"{func} takes a mask"
        return func(*args, **kwargs or {})


def run_on_meta(config, detect=False):
    batch = map_tensors(lambda tensor: tensor.to(META), random_batch(config, config.TRAIN.IMS_PER_BATCH))
    with META:
        model = build_detector(config, initialise=False)
    with NoWaiting():
        losses = model.losses(batch)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(sum(losses.values()), weights)  # which fails if a weight goes unused
        if detect:
            assert model.detect(batch).boxes.shape[0] == len(batch.pixels)
    assert [gradient.shape for gradient in gradients] == [weight.shape for weight in weights]


@kinds
def test_no_shape_depends_on_the_data_and_nothing_waits_for_the_host(kind):
    run_on_meta(demo_config(FAMILY[kind]), detect=True)


def test_soft_nms_and_voting_do_not_wait_either():
    run_on_meta(
        demo_config({"TEST.SOFT_NMS.ENABLED": True, "TEST.BBOX_VOTE.ENABLED": True, "TEST.DETECTIONS_PER_IM": 3}), True
    )


def test_the_guard_against_waiting_catches_a_mask_and_a_list():
    x = torch.zeros(3, device=META)
    with NoWaiting(), pytest.raises(AssertionError):
        x[x > 0] = x.sum()
    with NoWaiting(), pytest.raises(AssertionError):
        x + torch.ones(3).to(META)


@pytest.mark.parametrize("name", shipped_configs())
def test_each_shipped_config_takes_a_step(name):
    run_on_meta(build(*read_layers(name), {"MODEL.NUM_CLASSES": 4, "TRAIN.SCALES": (128,)}))


def detectrons_configs():
    return list(json.loads((GOLDEN / "cfg_resolved.json").read_text())) if GOLDEN.exists() else []


@needs_shared
@pytest.mark.parametrize(
    "name",
    slow_but([name for name in detectrons_configs() if "-50-" in name and "2x.y" not in name], detectrons_configs()),
)
def test_each_of_detectrons_configs_takes_a_step(name):
    run_on_meta(build(*read_layers(str(GOLDEN / "configs" / name)), {"TRAIN.SCALES": (128,)}))


@pytest.mark.parametrize("kind", slow_but(["recipe", "mask", "fast", "rpn_c4", "retinanet"], FAMILY))
def test_half_precision_gives_nearly_the_same_losses_in_float32(kind):
    config = demo_config(FAMILY[kind], {"TEST.RPN_POST_NMS_TOP_N": 10, "TEST.DETECTIONS_PER_IM": 10})
    model, batch = build_detector(config), random_batch(config, dtype=torch.bfloat16)
    losses = model.losses(batch)
    sum(losses.values()).backward()
    assert_close(losses, model.losses(random_batch(config)), atol=0.15, rtol=0.1)
    assert all(weight.grad.dtype == torch.float32 and weight.grad.isfinite().all() for weight in model.parameters())
    found = model.fused_for_inference(torch.bfloat16).detect(batch)
    assert {found.boxes.dtype, found.scores.dtype, *(each.dtype for each in found.extras.values())} == {torch.float32}


@kinds
def test_the_cpus_fast_paths_and_fusing_change_nothing(kind, monkeypatch):
    monkeypatch.setattr(conv_winograd, "_FEWEST_CHANNELS", 0)  # the demo's network is too narrow for it
    monkeypatch.setattr(conv_winograd, "_FEWEST_TILES", 0)
    monkeypatch.setattr(conv_winograd._Winograd, "apply", winograd := Mock(wraps=conv_winograd._Winograd.apply))
    # Every RoI is sampled, since rounding may swap two proposals that nearly tie.
    config = demo_config(FAMILY[kind], {"RETINANET.INFERENCE_TH": 0.0, "TRAIN.RPN_POST_NMS_TOP_N": 12})
    model, batch, fast = build_detector(config), random_batch(config), kernels_with(["rows", "onednn", "winograd"])
    losses, found = model.losses(batch), model.detect(batch)
    assert_close(model.with_kernels(fast).losses(batch), losses, atol=1e-5, rtol=1e-4)
    quickly = model.fused_for_inference(torch.float32).detect(batch)
    assert found.valid.any()
    assert_close(quickly.scores, found.scores, atol=1e-5, rtol=1e-4)
    assert_close(
        *(map_tensors(lambda masks: masks[:, :3], each.extras) for each in (quickly, found)), atol=1e-4, rtol=1e-4
    )
    assert winograd.called


@kinds
def test_images_with_no_objects_have_a_finite_loss_and_gradient(kind):
    config = demo_config(FAMILY[kind])
    step = Step(build_detector(config), Runtime(CPU, fast_paths=("rows",)), ProcessGroup())
    outcome = step.outcome(step(batch_of(config, [random_example(config, seed, objects=0) for seed in (0, 1)]), 0))
    assert 0 < outcome.gradient_norm < 1e3
    assert all(loss == 0 for name, loss in outcome.losses.items() if "cls" not in name)


@kinds
def test_more_slots_for_objects_change_nothing(kind):
    config = demo_config(FAMILY[kind])
    model, batch = build_detector(config), random_batch(config)
    padded = {
        name: torch.cat([field, torch.zeros_like(field)], 1)
        for name, field in batch._asdict().items()
        if "gt_" in name or "proposal" in name
    }
    assert_close(model.losses(batch._replace(**padded)), model.losses(batch))


@kinds
def test_two_groups_together_are_the_mean_of_each_alone(kind):
    config = demo_config(FAMILY[kind], {"MODEL.CONVENTIONS": "detectron"})
    model = build_detector(config)
    batch = batch_of(config, [random_example(config, seed, objects=1 + 2 * seed) for seed in range(4)])
    first, second = model.losses(batch.rows(0, 2)), model.losses(batch.rows(2, 4))
    assert_close(model.losses(batch), {name: (first[name] + second[name]) / 2 for name in first}, atol=1e-4, rtol=1e-3)


def test_detectrons_losses_by_hand():
    """With zeros in the last layers, every logit and delta is 0."""
    config = demo_config({"MODEL.CONVENTIONS": "detectron", "TRAIN.RPN_BATCH_SIZE_PER_IM": 10_000})
    model, batch = build_detector(config), random_batch(config)
    for layer in (model.rpn.objectness, model.rpn.deltas, model.box_head.classes):
        torch.nn.init.zeros_(layer.weight)
    targets = rpn_targets(model.rpn.grid(*batch.pixels.shape[2:]), batch, anchor_rules(config), config.TRAIN)
    errors = targets.deltas.abs()
    smooth = torch.where(errors < 1 / 9, errors**2 * 9 / 2, errors - 1 / 18).sum(2) * targets.positive
    losses = model.losses(batch)
    assert_close(losses["loss_rpn_cls"], torch.tensor(2.0).log() * targets.valid.sum() / (2 * 10_000))
    assert_close(losses["loss_rpn_bbox"], (smooth.sum(1) / targets.valid.sum(1)).sum() / 2)
    assert_close(losses["loss_cls"], torch.tensor(4.0).log())


@pytest.mark.parametrize(
    ("setting", "last_frozen"),
    [({"TRAIN.FREEZE_AT": 2}, "body.res2"), ({"TRAIN.FREEZE_CONV_BODY": True}, "fpn.output")],
)
def test_freezing(setting, last_frozen):
    weights = dict(build_detector(demo_config(setting)).named_parameters())
    count = max(place for place, name in enumerate(weights) if name.startswith(last_frozen)) + 1
    assert [weight.requires_grad for weight in weights.values()] == [False] * count + [True] * (len(weights) - count)


def test_the_first_weights_do_not_depend_on_who_else_draws_meanwhile(monkeypatch):
    expected, init = build_detector(demo_config()).state_dict(), Conv.__init__
    monkeypatch.setattr(Conv, "__init__", lambda *given, **named: (torch.rand(3), init(*given, **named))[1])
    assert_close(build_detector(demo_config()).state_dict(), expected, atol=0, rtol=0)
