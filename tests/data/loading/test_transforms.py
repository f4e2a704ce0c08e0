"""Resizing and mirroring an image and its objects."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ImageOps
from torch.utils._python_dispatch import TorchDispatchMode

from rcnn_cli import load
from rcnn_cli.data.loading.collate import collate
from rcnn_cli.data.loading.examples import SampleSpec, example_of
from rcnn_cli.data.loading.transforms import interpolate, resize_transform
from tests.torchvision_models import photograph
from tests.untrained import untrained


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


def test_the_inverse_brings_a_mirrored_images_detections_back():
    detector, image = load(untrained("mask"), "cpu"), photograph(100, 80)

    def detected(image, flipped):
        transform = SampleSpec(0, 128, 160, flipped).transform(image.size, detector.config)
        [[found]] = detector._runner([collate([example_of(image, transform, detector.config)], (160, 128))])
        return found

    ours, in_mirror = detected(image, flipped=True), detected(ImageOps.mirror(image), flipped=False)
    x1, y1, x2, y2 = in_mirror.boxes.T
    assert len(x1) > 3
    assert_allclose(ours.boxes, np.stack([100 - x2, y1, 100 - x1, y2], 1), atol=1e-4)
    assert_array_equal(ours.extras["masks"], in_mirror.extras["masks"][:, :, ::-1])
