"""Forward hooks fire on every layer, and the plain forms that they bring in compute what the faster ones do."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rcnn_cli import load
from rcnn_cli.model.build import build_detector
from rcnn_cli.model.faster_rcnn import StoredProposals
from rcnn_cli.ops.kernels import Kernels
from tests.support import FAMILY, demo_config, random_batch
from tests.untrained import untrained

FROZEN_NORMS = {
    "RESNETS.STEM_FUNC": "basic_bn_stem",
    "RESNETS.TRANS_FUNC": "bottleneck_transformation",
    "RESNETS.SHORTCUT_FUNC": "basic_bn_shortcut",
}


def outputs_of(model, batch):
    losses = model.losses(batch)
    found = model(batch)
    gradients = torch.autograd.grad(sum(losses.values()), list(model.parameters()))
    return losses, gradients, found.scores, {name: rows[:, :2] for name, rows in found.extras.items()}


@pytest.mark.parametrize("kind", ["mask", "mask_c4", "fast_mask", "rpn", "retinanet"])
def test_every_hook_fires_and_changes_nothing(kind):
    few = {"TRAIN.RPN_POST_NMS_TOP_N": 8, "TEST.RPN_POST_NMS_TOP_N": 8, "TRAIN.BATCH_SIZE_PER_IM": 16}
    config = demo_config(FAMILY[kind], few, {"RETINANET.INFERENCE_TH": 0.0, "TEST.DETECTIONS_PER_IM": 4})
    model, batch, fired = build_detector(config), random_batch(config), set()
    expected = outputs_of(model, batch)
    layers = {each for each in model.modules() if not isinstance(each, nn.ModuleList | nn.ModuleDict | StoredProposals)}
    for layer in layers:
        layer.register_forward_hook(lambda layer, *_: fired.add(layer))
    assert_close(outputs_of(model, batch), expected, atol=1e-4, rtol=1e-3)
    assert fired == layers


def test_a_hook_inside_a_stage_takes_it_off_the_fused_kernel():
    config, fused = demo_config(FROZEN_NORMS), []
    body = build_detector(config).with_kernels(Kernels(stage=lambda x, blocks: fused.append(1) or x)).body
    body.res3[1].convs[0].register_forward_pre_hook(lambda *_: None)
    assert [level.shape[1] for level in body(random_batch(config).pixels)] == [16, 32, 32, 32]
    assert len(fused) == 3


def test_a_loaded_detectors_hook_fires_at_any_threshold():
    detector, image, seen = load(untrained(), "cpu"), np.zeros((48, 64, 3), np.uint8), []
    detector.predict(image, 0)
    with detector.model.box_head.classes.register_forward_hook(lambda *call: seen.append(call[2].shape[-1])):
        detector.predict(image)
        detector.predict(image, 0)
    detector.predict(image, 0)
    assert seen == [4, 4]
