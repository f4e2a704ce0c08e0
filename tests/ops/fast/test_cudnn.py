"""The fused convolutions against their references, with cuDNN's calls stood in for."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from rcnn_cli.model.build import resnet_design
from rcnn_cli.ops import conv
from rcnn_cli.ops.fast import conv_cudnn, stage_fused
from tests.support import demo_config, stage_both_ways, with_gradients


@pytest.fixture
def _pretend_cudnn(monkeypatch):
    """cuDNN's two calls are stood in for by what they are documented to compute."""
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda *given: F.conv2d(*given).relu())
    monkeypatch.setattr(
        torch, "cudnn_convolution_add_relu", lambda x, w, z, alpha, *rest: (F.conv2d(x, w, *rest) + alpha * z).relu()
    )


@pytest.mark.usefixtures("_pretend_cudnn")
@pytest.mark.parametrize(("size", "height", "has_skip"), [(3, 8, False), (3, 8, True), (7, 8, False), (7, 7, False)])
def test_the_fused_convolution_and_its_gradient(size, height, has_skip):
    inputs = [torch.randn(2, 3, height, 10), torch.randn(8, 3, size, size), torch.randn(8)]
    inputs += [torch.randn(2, 8, 4, 5)] * has_skip
    geometry = conv.Geometry((2, 2), (size // 2, size // 2), (1, 1), 1)
    fused, plain = (
        with_gradients(lambda x, w, bias, skip=None, way=way: way.conv(x, w, bias, geometry, skip, True), *inputs)
        for way in (conv_cudnn, conv)
    )
    assert_close(fused, plain, atol=1e-3, rtol=1e-4)


@pytest.mark.usefixtures("_pretend_cudnn")
@pytest.mark.parametrize(
    ("depth", "number", "settings"),
    [
        (18, 2, {}),
        (18, 3, {}),
        (50, 2, {}),
        (50, 3, {"RESNETS.STRIDE_1X1": True}),
        (50, 3, {"RESNETS.NUM_GROUPS": 2}),
    ],
)
@pytest.mark.parametrize("input_learns", [True, False])
def test_a_fused_stage_equals_its_blocks(depth, number, settings, input_learns):
    frozen = {"RESNETS.TRANS_FUNC": "bottleneck_transformation", "RESNETS.SHORTCUT_FUNC": "basic_bn_shortcut"}
    config = demo_config(frozen, settings, {"MODEL.CONV_BODY": f"FPN.add_fpn_ResNet{depth}_conv5_body"})
    blocks = resnet_design(config).stage(number, stride=number - 1)
    x = torch.randn(2, blocks[0].convs[0].weight.shape[1], 6, 7)
    steps = stage_fused.Steps(conv_cudnn.conv, stage_fused.input_grad)
    assert_close(*stage_both_ways(blocks, x, steps, input_learns), atol=1e-3, rtol=1e-3)
