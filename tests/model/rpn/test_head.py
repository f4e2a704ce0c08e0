"""The RPN's sampled anchors, and its faster forms against the plain one."""

import pytest
import torch
from torch.testing import assert_close

from rcnn_cli.model.build import anchor_rules, build_detector
from rcnn_cli.model.rpn.fast_head import predict_all, predict_at
from rcnn_cli.model.rpn.targets import rpn_targets
from rcnn_cli.ops import boxes as box_ops
from tests.support import FAMILY, demo_config, random_batch


def test_the_anchors_that_are_drawn_do_not_depend_on_the_canvas():
    config = demo_config({"TRAIN.RPN_STRADDLE_THRESH": 0})
    drawn = []
    for canvas in ((160, 128), (256, 192)):
        anchors = build_detector(config).rpn.grid(*canvas[::-1])
        drawn.append(
            anchors.boxes[
                rpn_targets(anchors, random_batch(config, canvas=canvas), anchor_rules(config), config.TRAIN).indices
            ]
        )
    assert_close(*drawn)


@pytest.mark.parametrize("kind", ["faster", "c4"])
def test_the_fused_and_the_sparse_form_equal_the_plain_one_and_so_do_their_gradients(kind):
    config = demo_config(FAMILY[kind], {"TRAIN.RPN_BATCH_SIZE_PER_IM": 400})
    model, batch = build_detector(config), random_batch(config)
    rpn, pyramid = model.rpn, model.pyramid(batch)
    anchors = rpn.grid(*batch.pixels.shape[2:])
    indices = rpn_targets(anchors, batch, anchor_rules(config), config.TRAIN).indices
    results = []
    dense = [box_ops.take(each, indices) for each in (rpn(pyramid), predict_all(rpn, pyramid))]
    for predicted in (*dense, predict_at(rpn, pyramid, anchors, indices)):
        results.append([predicted, *torch.autograd.grad(predicted.sin().sum(), [*pyramid.maps, *rpn.parameters()])])
    assert_close(results[1:], results[:1] * 2, atol=1e-3, rtol=1e-4)
