"""Non-maximum suppression."""

import torch

from rcnn_cli.ops.nms import nms


def test_a_suppressed_box_suppresses_nothing_and_padding_neither():
    chain = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 10], [3, 0, 13, 10], [6, 0, 16, 10]])
    assert nms(chain, torch.tensor([False, True, True, True]), 0.5).tolist() == [False, True, False, True]
