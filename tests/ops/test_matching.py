"""Matching by IoU, against the whole matrix."""

import torch
import torchvision
from hypothesis import given
from torch.testing import assert_close

from rcnn_cli.ops.matching import match
from tests.support import boxes_of, seeds


@given(seeds)
def test_matching_agrees_with_the_whole_matrix(seed):
    torch.manual_seed(seed)
    candidates, objects = boxes_of(1, 50).round(), boxes_of(1, 6).round()
    eligible, real = torch.rand(1, 50) < 0.8, torch.rand(1, 6) < 0.7
    matrix = torchvision.ops.box_iou(objects[0], candidates[0]) * real[0, :, None] * eligible
    found = match(candidates, eligible, objects, real)
    assert_close((found.iou[0], found.gt_index[0], found.gt_iou[0]), (*matrix.max(0), matrix.amax(1)))
    assert found.is_best[0].tolist() == ((matrix == matrix.amax(1, keepdim=True)) & (matrix > 0)).any(0).tolist()


def test_matching_in_chunks_keeps_the_first_of_equal_objects(monkeypatch):
    monkeypatch.setattr("rcnn_cli.ops.matching._PAIRS_AT_ONCE", 1)
    box, true = torch.tensor([[[0.0, 0, 4, 4]]]), torch.ones(1, 3, dtype=torch.bool)
    objects = torch.tensor([[[0.0, 0, 1, 1], [0, 0, 4, 2], [0, 2, 4, 4]]])
    found = match(box, true[:, :1], objects, true)
    assert (found.iou.item(), found.gt_index.item()) == (0.5, 1)
