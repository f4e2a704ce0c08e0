"""A convolution with what follows it."""

import pytest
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


@pytest.mark.parametrize("channels", [3, 4, 7, 12, 16])
def test_a_narrow_strided_shortcut_has_the_gradient_that_float64_gives(channels):
    """oneDNN, which float64 does not go through, corrupts memory on these if it is handed the stride."""
    x, weight = (torch.randn(*shape, channels).permute(0, 3, 1, 2) for shape in ((4, 32, 41), (8, 1, 1)))
    geometry = conv.Geometry((2, 2), (0, 0), (1, 1), 1)
    ours = with_gradients(lambda x, weight: conv.conv(x, weight, None, geometry, None, False), x, weight)
    exact = with_gradients(lambda x, weight: F.conv2d(x, weight, stride=2), x.double(), weight.double())
    assert_close(ours, exact, atol=1e-3, rtol=1e-4, check_dtype=False)
