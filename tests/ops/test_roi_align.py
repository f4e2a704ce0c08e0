"""RoIAlign against torchvision's."""

import pytest
import torch
import torchvision
from torch.testing import assert_close

from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.ops.roi_align import roi_align
from tests.support import boxes_of, with_gradients


@pytest.mark.parametrize("samples", [0, 1, 2])
def test_roi_align_equals_torchvisions_on_each_level(samples):
    maps = [torch.randn(2, 5, 16 >> level, 20 >> level) for level in range(2)]
    windows, levels = boxes_of(2, 9) / 3 - 3, torch.randint(2, (2, 9))

    def theirs(*maps):
        each = [torchvision.ops.roi_align(level, list(windows + 0.5), 3, 1, samples, aligned=True) for level in maps]
        return torch.where(levels.view(-1, 1, 1, 1) == 0, *each).permute(0, 2, 3, 1).view(2, 9, 3, 3, 5)

    ours = with_gradients(lambda *maps: roi_align(Pyramid(maps), windows, levels, 3, samples), *maps)
    assert_close(ours, with_gradients(theirs, *maps), atol=1e-4, rtol=1e-4)
