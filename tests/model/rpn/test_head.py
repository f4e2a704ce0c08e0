"""The RPN's sampled anchors, and its faster forms against the plain one."""

import pytest
import torch
from torch.testing import assert_close

from rcnn_cli.model.build import build_detector
from rcnn_cli.model.rpn.targets import rpn_targets
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.matching import match
from tests.support import FAMILY, demo_config, random_batch


def test_the_anchors_that_are_drawn_do_not_depend_on_the_canvas():
    config = demo_config({"TRAIN.RPN_STRADDLE_THRESH": 0})
    drawn = []
    for canvas in ((160, 128), (256, 192)):
        anchors = build_detector(config).rpn.grid(*canvas[::-1])
        drawn.append(anchors.boxes[rpn_targets(anchors, random_batch(config, canvas=canvas), config, match).indices])
    assert_close(*drawn)


@pytest.mark.parametrize("kind", ["faster", "c4"])
def test_the_sparse_rpn_gradient_equals_the_dense_one(kind):
    config = demo_config(FAMILY[kind], {"TRAIN.RPN_BATCH_SIZE_PER_IM": 400})
    model, batch = build_detector(config), random_batch(config)
    rpn, pyramid = model.rpn, model.pyramid(batch)
    anchors = rpn.grid(*batch.pixels.shape[2:])
    indices = rpn_targets(anchors, batch, config, match).indices
    results = []
    for predicted in (rpn.forward_at_anchors(pyramid, anchors.locate(indices)), box_ops.take(rpn(pyramid), indices)):
        results.append([predicted, *torch.autograd.grad(predicted.sin().sum(), [*pyramid.maps, *rpn.parameters()])])
    assert_close(*results, atol=1e-3, rtol=1e-4)
