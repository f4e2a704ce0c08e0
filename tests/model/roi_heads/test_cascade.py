"""Cascade R-CNN's stages. test_detectron2_parity.py compares the whole model with Detectron2's."""

import math

import pytest
import torch
from torch.testing import assert_close

from rcnn_cli.config.merge import build
from rcnn_cli.config.parse import read_layers
from rcnn_cli.messages import InputError
from rcnn_cli.model.build import build_detector
from rcnn_cli.model.roi_heads.targets import relabel_rois
from rcnn_cli.structures import Batch, Proposals
from tests.model.test_detectors import run_on_meta
from tests.support import demo_config, random_batch

CASCADE = {"FAST_RCNN.CASCADE_IOUS": (0.6, 0.7), "MODEL.CLS_AGNOSTIC_BBOX_REG": True}
VARIANTS = {
    "separate": CASCADE,
    "shared": CASCADE | {"FAST_RCNN.CASCADE_SHARES_HEAD": True},
    "class_specific": CASCADE | {"MODEL.CLS_AGNOSTIC_BBOX_REG": False},
}
variants = pytest.mark.parametrize("variant", VARIANTS)


def test_moved_rois_are_labelled_afresh_by_hand():
    sizes = torch.full((1, 2), 100.0)
    batch = Batch(torch.empty(1, 3, 0, 0), 2 * sizes, sizes, scales=torch.full((1, 2), 2.0))._replace(
        gt_boxes=torch.tensor([[[0.0, 0, 10, 10], [20, 20, 40, 40], [60, 60, 80, 80]]]),
        gt_labels=torch.tensor([[3, 1, 2]]),
        gt_valid=torch.tensor([[True, True, False]]),
    )
    rois = [
        [0.0, 0, 10, 7],  # 70 of the first object's 100 pixels, which is too few
        [20, 20, 40, 35],  # 300 of the second's 400, which is just enough
        [0, 0, 10, 10],  # the first itself
        [60, 60, 80, 80],  # on a slot that holds no object
        [100, 20, 100, 40],  # clipped to nothing
        [0, 0, 10, 10],  # padding
    ]
    boxes = torch.tensor([rois])
    targets = relabel_rois(boxes, torch.arange(6)[None] < 5, batch, least_iou=0.75, offset=0)
    assert targets.valid.tolist() == [[True, True, True, True, False, False]]
    assert targets.labels.tolist() == targets.box_labels.tolist() == [[0, 1, 3, 0, 0, 0]]
    assert_close(targets.iou[0, :4], torch.tensor([0.7, 0.75, 1, 0]))
    assert_close((targets.original_rois, targets.rois), (boxes, 2 * boxes))
    assert_close(targets.deltas[0, 1:3], torch.tensor([[0, 2.5 / 15, 0, math.log(20 / 15)], [0, 0, 0, 0]]))


@variants
def test_no_shape_depends_on_the_data_and_nothing_waits_for_the_host(variant):
    run_on_meta(demo_config(VARIANTS[variant]), detect=True)


def test_a_setting_for_testing_does_not_change_what_the_stages_learn():
    configs = [demo_config(CASCADE, {"TEST.BBOX_REG": regresses}) for regresses in (True, False)]
    assert_close(*(build_detector(config).losses(random_batch(config)) for config in configs), atol=0, rtol=0)


def test_a_head_that_is_part_of_the_resnet_has_no_later_stages():
    with pytest.raises(InputError, match=r"CASCADE_IOUS .* with a res5 head"):
        build_detector(build(*read_layers("e2e_faster_rcnn_R-50-C4_1x"), CASCADE))


def doubled(slots):
    return torch.cat([slots, torch.zeros_like(slots)], 1)


@variants
def test_more_slots_for_objects_and_proposals_change_nothing(variant):
    # The sample has room to spare, so that it holds padding too.
    config = demo_config(VARIANTS[variant], {"TRAIN.RPN_POST_NMS_TOP_N": 12})
    model, batch = build_detector(config), random_batch(config)
    head, pyramid = model.box_head, model.pyramid(batch)
    proposals = model.rpn.propose(pyramid, batch, training=True)
    more_objects = batch._replace(**{name: doubled(each) for name, each in batch._asdict().items() if "gt_" in name})
    more_proposals = Proposals(*map(doubled, proposals))

    losses = head.losses(pyramid, head.targets(more_proposals, more_objects), more_objects)
    assert_close(losses, head.losses(pyramid, head.targets(proposals, batch), batch))
    gradients = torch.autograd.grad(sum(losses.values()), [*head.parameters(), *pyramid.maps])
    assert all(gradient.isfinite().all() for gradient in gradients)

    with torch.no_grad():
        found, padded = (head.detect(pyramid, each, batch).by_image() for each in (proposals, more_proposals))
    for one, other in zip(found, padded, strict=True):
        assert len(one.boxes)
        assert_close((other.scores, other.boxes), (one.scores, one.boxes))
