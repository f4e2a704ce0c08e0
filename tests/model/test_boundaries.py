"""Which side of each threshold a value that lies exactly on it falls, and where pooling and mirroring put things."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import roi_align

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.formats.proposals import outside_crowds
from rcnn_cli.data.loading.examples import SampleSpec, training_example
from rcnn_cli.data.splits.assign import read_training_files
from rcnn_cli.model.build import build_pooler
from rcnn_cli.model.roi_heads.postprocess import select_detections
from rcnn_cli.model.roi_heads.targets import roi_targets
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.structures import Proposals
from tests.support import batch_of, demo_config, random_example, small_coco, write_coco


@pytest.mark.parametrize(("conventions", "aligned"), [("detectron2", True), ("torchvision", False)])
def test_an_roi_is_pooled_from_where_its_conventions_say(conventions, aligned):
    config = demo_config({"MODEL.CONVENTIONS": conventions})
    features, rois = torch.randn(1, 3, 12, 16), torch.tensor([[5.0, 3, 41, 30]])
    pooled = build_pooler(config, config.FAST_RCNN)(Pyramid([features]), rois[None])[0]
    assert_close(pooled, roi_align(features, [rois], 7, 1 / 4, 2, aligned), atol=1e-5, rtol=1e-4)


def test_an_roi_that_overlaps_by_exactly_the_threshold_is_foreground():
    config = demo_config()
    batch = batch_of(config, [random_example(config, 0, size=(160, 128), objects=1)])  # which is not resized
    batch.gt_boxes[0, 0] = torch.tensor([0, 0, 40, 40])
    halves = torch.tensor([[[0.0, 0, 40, 20], [0, 0, 40, 19]]])
    sampled = roi_targets(
        Proposals(halves, torch.ones(1, 2), torch.ones(1, 2, dtype=torch.bool)),
        batch,
        config.TRAIN,
        config.conventions.offset,
    )
    assert sorted(sampled.rois[sampled.labels > 0][:, 3].tolist()) == [20, 40]
    assert sorted(sampled.rois[sampled.box_labels > 0][:, 3].tolist()) == [20, 40]


def test_a_detection_that_scores_exactly_the_threshold_is_left_out():
    boxes, scores = torch.tensor([[[[0.0, 0, 9, 9], [20, 20, 29, 29]]]]), torch.tensor([[[0.25, 0.5]]])
    found = select_detections(boxes, scores, 0.25, demo_config().TEST, demo_config().conventions)
    assert found.scores[found.valid].tolist() == [0.5]


def test_a_stored_proposal_may_lie_in_a_crowd_by_exactly_the_threshold():
    proposals = np.array([[0, 0, 10, 10], [1, 0, 11, 10]])
    assert outside_crowds(proposals, np.array([[5, 0, 50, 10]]), 0.5).tolist() == [[0, 0, 10, 10]]


@pytest.mark.parametrize(("conventions", "extent"), [("detectron2", [60, 10, 90, 30]), ("detectron", [59, 10, 89, 30])])
def test_an_outline_is_mirrored_as_its_conventions_say(conventions, extent):
    """Detectron takes a polygon's x to width - 1 - x."""
    coco = small_coco([[[10, 10, 30, 20]]])
    coco["annotations"][0]["segmentation"] = [[10, 10, 40, 10, 10, 30]]
    file = write_coco(Path("data"), coco)
    config = demo_config({"MODEL.CONVENTIONS": conventions, "MODEL.MASK_ON": True, "TRAIN.DATASETS": (str(file),)})
    example = training_example(read_training_files(config, Findings()), SampleSpec(0, 80, 100, flipped=True), config)
    assert (example.gt_boxes.tolist(), example.gt_extents.tolist()) == ([[60, 10, 90, 30]], [extent])
    assert example.gt_masks[0, 100, [5, -5]].tolist() == [0, 255]  # the triangle's foot is now on the right
