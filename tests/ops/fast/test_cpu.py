"""The CPU's faster kernels against their references."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from rcnn_cli.model.backbone.timm import TimmBackbone
from rcnn_cli.ops import conv
from rcnn_cli.ops.fast import conv_winograd, linear_onednn
from rcnn_cli.runtime.fast_paths import cpu_fast_paths, kernels_with
from tests.support import with_gradients


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 4, 8), (3, 7, 7), (2, 13, 22)])
def test_winograd_equals_the_direct_convolution(shape, monkeypatch):
    monkeypatch.setattr(conv_winograd, "_FEWEST_CHANNELS", 0)
    monkeypatch.setattr(conv_winograd, "_FEWEST_TILES", 0)
    monkeypatch.setattr(conv_winograd, "_MOST_CELLS", 100)
    monkeypatch.setattr(conv_winograd, "_STRIP_CELLS", 70)
    images, height, width = shape
    inputs = (
        torch.randn(images, 6, height, width),
        torch.randn(5, 6, 3, 3),
        torch.randn(5),
        torch.randn(images, 5, height, width),
    )
    geometry = conv.Geometry((1, 1), (1, 1), (1, 1), 1)
    ours, direct = (
        with_gradients(lambda x, weight, bias, skip, way=way: way.conv(x, weight, bias, geometry, skip, True), *inputs)
        for way in (conv_winograd, conv)
    )
    assert_close(ours, direct, atol=2e-3, rtol=1e-3)


def test_the_onednn_product_equals_the_usual_one():
    inputs = torch.randn(2, 7, 9), torch.randn(5, 9), torch.randn(5)
    assert_close(with_gradients(linear_onednn.linear, *inputs), with_gradients(F.linear, *inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["test_convnext", "test_vit"])
def test_a_network_of_timms_gives_the_same_with_our_kernels(name):
    backbone, pixels = TimmBackbone.create(name), torch.randn(2, 3, 64, 96)

    def maps_and_gradients(fast_paths):
        backbone.kernels = kernels_with(fast_paths)
        last = backbone(pixels)[-1]
        return last, torch.autograd.grad(last[:, 0].sum(), list(backbone.parameters()), materialize_grads=True)

    assert_close(maps_and_gradients(cpu_fast_paths(torch.float32)), maps_and_gradients(()), atol=1e-3, rtol=1e-3)
