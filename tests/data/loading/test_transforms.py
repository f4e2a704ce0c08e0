"""Resizing and mirroring an image and its objects."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rcnn_cli.data.loading.bilinear import interpolate
from rcnn_cli.data.loading.transforms import resize_transform


@pytest.mark.parametrize(
    ("size", "rule"), [((1332, 600), "floored"), ((600, 1332), "eight_bit"), ((1334, 600), "one_scale")]
)
def test_no_resize_samples_past_its_input_which_a_gpu_would_not_clamp(size, rule):
    class Reach(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "upsample" in str(operator):
                planes, lengths, _, *scales = args
                excess.extend((new - 0.5) / by - 0.5 - old for new, by, old in zip(lengths, scales, planes.shape[2:]))
            return operator(*args, **kwargs or {})

    excess = []
    with Reach():
        interpolate(torch.zeros(*size[::-1], 3), resize_transform(np.array(size), 800, 1333, rule), rule)
    assert max(excess) < 0
