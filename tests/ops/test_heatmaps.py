import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from torch.testing import assert_close
from torchvision.models.detection.roi_heads import heatmaps_to_keypoints

from rcnn_cli.ops.heatmaps import cells_of, peaks, upsampling_matrix
from tests.support import Golden, needs_shared, seeds


@needs_shared
def test_peaks_are_detectrons():
    case = Golden("keypoint/decode")
    ours = peaks(case.tensor("heatmaps"), case.tensor("boxes"), least_side=1)
    assert_close(ours[..., :2], case.tensor("keypoints")[:, :2].mT, atol=1e-3, rtol=0)


@given(seeds)
def test_a_peak_is_the_brightest_pixel_of_the_whole_enlarged_map(seed):
    torch.manual_seed(seed)
    centres, cells = torch.rand(2, 3, 2, 1, 1) * 28, torch.stack(torch.meshgrid(*[torch.arange(28)] * 2, indexing="xy"))
    maps = 12 * (-(cells - centres).square().sum(2) / 4).exp() + torch.randn(2, 3, 28, 28) / 4
    corners = torch.rand(2, 2) * 50
    boxes = torch.cat([corners, corners + 300 ** torch.rand(2, 2)], 1)
    assert_close(peaks(maps, boxes)[..., :2], heatmaps_to_keypoints(maps, boxes)[0][..., :2], atol=1e-3, rtol=0)


def test_the_confidence_is_the_mass_near_the_point():
    maps = torch.zeros(1, 2, 56, 56)
    maps[0, :, 20, 30] = maps[0, 1, 40, 5] = 30
    assert_close(peaks(maps, torch.tensor([[0.0, 0, 56, 56]]))[0], torch.tensor([[30.5, 20.5, 1], [30.5, 20.5, 0.5]]))


@pytest.mark.parametrize("fades", [False, True])
def test_upsampling_is_pytorchs_or_detectrons_fixed_deconvolution(fades):
    x, matrix, tent = torch.randn(1, 1, 5, 5), upsampling_matrix(5, 2, fades), torch.tensor([0.25, 0.75, 0.75, 0.25])
    deconvolved = F.conv_transpose2d(x, tent.outer(tent)[None, None], stride=2, padding=1)
    assert_close(matrix @ x @ matrix.T, deconvolved if fades else F.interpolate(x, scale_factor=2, mode="bilinear"))


def test_a_point_on_the_far_edge_has_the_last_cell_and_one_beyond_has_none():
    points = torch.tensor([[10, 20, 2], [18, 28, 1], [13, 27, 2], [18.1, 22, 2], [13, 27, 0]])
    cells, inside = cells_of(points, torch.tensor([10.0, 20, 18, 28]), 4)
    assert (cells.tolist(), inside.tolist()) == ([0, 15, 13, 0, 0], [True, True, True, False, False])
