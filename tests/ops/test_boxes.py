"""Encoding and decoding boxes."""

import math

import torch
from hypothesis import given
from torch.testing import assert_close

from rcnn_cli.ops import boxes as box_ops
from tests.support import boxes_of, seeds


@given(seeds)
def test_decoding_undoes_encoding(seed):
    torch.manual_seed(seed)
    sources, targets = boxes_of(20), boxes_of(20)
    assert_close(box_ops.decode(sources, box_ops.encode(sources, targets), 10), targets, atol=1e-3, rtol=0)


def test_decoding_caps_growth():
    decoded = box_ops.decode(torch.tensor([0.0, 0, 10, 10]), torch.tensor([0.0, 0, 50, 0]), math.log(4))
    assert_close(decoded, torch.tensor([-15.0, 0, 25, 10]))
