"""The CPU's kernels for timm's networks, against the functions of PyTorch's that they stand in for."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from rcnn_cli.model.backbone.timm import TimmBackbone
from rcnn_cli.ops.fast.attention_cpu import attention
from rcnn_cli.ops.fast.depthwise_cpu import conv2d
from rcnn_cli.runtime.fast_paths import kernels_with
from tests.support import with_gradients


@pytest.mark.parametrize("tokens", [9, 260])
@pytest.mark.parametrize(
    "options", [{}, {"attn_mask": None, "dropout_p": 0.0}, {"is_causal": True}, {"scale": 0.5}, {"scale": 0.0}]
)
def test_attention_is_pytorchs(tokens, options):
    inputs = torch.randn(3, 2, 3, tokens, 8)
    both = (attention, F.scaled_dot_product_attention)
    assert_close(*(with_gradients(lambda *x, f=f: f(*x, **options), *inputs) for f in both), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("size", "stride", "padding", "outputs"),
    [
        ((7, 7), (1, 1), (3, 3), 6),
        ((1, 5), (1, 1), (0, 2), 6),
        ((3, 3), (1, 1), (0, 0), 6),
        ((3, 3), (1, 1), (4, 1), 6),
        ((3, 3), (1, 1), "same", 6),
        ((3, 3), (2, 2), (1, 1), 6),
        ((3, 3), (1, 1), (1, 1), 12),
    ],
)
def test_a_depthwise_convolution_is_pytorchs(size, stride, padding, outputs):
    inputs = torch.randn(2, 6, 5, 9), torch.randn(outputs, 1, *size), torch.randn(outputs)
    both = [lambda *x, f=f: f(*x, stride, padding, (1, 1), 6) for f in (conv2d, F.conv2d)]
    assert_close(*(with_gradients(each, *inputs) for each in both), atol=1e-4, rtol=1e-4)


def test_a_network_of_timms_calls_them_without_knowing():
    backbone, pixels = TimmBackbone.create("test_convnext"), torch.randn(1, 3, 64, 64)
    layer, names = backbone.net.stages_1.blocks[0].conv_dw, []
    layer.register_forward_hook(lambda _, __, output: names.append(output.grad_fn.next_functions[0][0].name()))
    plain = backbone(pixels)
    backbone.kernels = kernels_with(["depthwise"])
    assert_close(backbone(pixels), plain, atol=1e-4, rtol=1e-4)
    assert [name == "_DepthwiseBackward" for name in names] == [False, True]
