"""A convolution with what follows it."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from rcnn_cli.ops import conv
from tests.support import with_gradients


def test_a_lateral_connection_is_a_convolution_plus_the_coarser_map_enlarged():
    inputs = torch.randn(2, 5, 4, 6), torch.randn(3, 5, 1, 1), torch.randn(3), torch.randn(2, 3, 2, 3)
    theirs = with_gradients(lambda *given: F.conv2d(*given[:3]) + F.interpolate(given[3], scale_factor=2), *inputs)
    assert_close(with_gradients(conv.lateral, *inputs), theirs, atol=1e-4, rtol=1e-4)


def test_folding_gives_the_bits_of_a_product_and_a_conversion():
    weight, scale = torch.randn(4, 3, 3, 3), torch.randn(4)
    ours = with_gradients(lambda weight: conv.fold(weight, scale, torch.bfloat16), weight)
    assert_close(
        ours, with_gradients(lambda weight: (weight * scale.view(4, 1, 1, 1)).bfloat16(), weight), atol=0, rtol=0
    )
