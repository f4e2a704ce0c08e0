"""The plain operations against independent implementations and hand arithmetic."""

import math

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rcnn_cli.model.backbone.resnet import stage
from rcnn_cli.model.losses import group_mean
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops import conv, rows
from rcnn_cli.ops.fast import conv_cudnn, conv_winograd, linear_onednn, stage_fused
from rcnn_cli.ops.focal_loss import focal_loss
from rcnn_cli.ops.matching import match
from rcnn_cli.ops.nms import nms
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.ops.roi_align import roi_align
from rcnn_cli.ops.sampling import random_keys, sample
from tests.support import demo_config, stage_both_ways, with_gradients

seeds = st.integers(0, 10_000)


def boxes_of(*shape):
    corners = torch.rand(*shape, 2) * 50
    return torch.cat([corners, corners + 1 + torch.rand(*shape, 2) * 30], -1)


@given(seeds)
def test_decoding_undoes_encoding(seed):
    torch.manual_seed(seed)
    sources, targets = boxes_of(20), boxes_of(20)
    assert_close(box_ops.decode(sources, box_ops.encode(sources, targets), 10), targets, atol=1e-3, rtol=0)


def test_decoding_caps_growth():
    decoded = box_ops.decode(torch.tensor([0.0, 0, 10, 10]), torch.tensor([0.0, 0, 50, 0]), math.log(4))
    assert_close(decoded, torch.tensor([-15.0, 0, 25, 10]))


@given(seeds)
def test_matching_agrees_with_the_whole_matrix(seed):
    torch.manual_seed(seed)
    candidates, objects = boxes_of(1, 50).round(), boxes_of(1, 6).round()
    eligible, real = torch.rand(1, 50) < 0.8, torch.rand(1, 6) < 0.7
    matrix = torchvision.ops.box_iou(objects[0], candidates[0]) * real[0, :, None] * eligible
    found = match(candidates, eligible, objects, real)
    assert_close((found.iou[0], found.gt_index[0], found.gt_iou[0]), (*matrix.max(0), matrix.amax(1)))
    assert found.is_best[0].tolist() == ((matrix == matrix.amax(1, keepdim=True)) & (matrix > 0)).any(0).tolist()


def test_matching_in_chunks_keeps_the_first_of_equal_objects(monkeypatch):
    monkeypatch.setattr("rcnn_cli.ops.matching._PAIRS_AT_ONCE", 1)
    box, true = torch.tensor([[[0.0, 0, 4, 4]]]), torch.ones(1, 3, dtype=torch.bool)
    objects = torch.tensor([[[0.0, 0, 1, 1], [0, 0, 4, 2], [0, 2, 4, 4]]])
    found = match(box, true[:, :1], objects, true)
    assert (found.iou.item(), found.gt_index.item()) == (0.5, 1)


def test_a_suppressed_box_suppresses_nothing_and_padding_neither():
    chain = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 10], [3, 0, 13, 10], [6, 0, 16, 10]])
    assert nms(chain, torch.tensor([False, True, True, True]), 0.5).tolist() == [False, True, False, True]


@pytest.mark.parametrize("samples", [0, 1, 2])
def test_roi_align_equals_torchvisions_on_each_level(samples):
    maps = [torch.randn(2, 5, 16 >> level, 20 >> level) for level in range(2)]
    windows, levels = boxes_of(2, 9) / 3 - 3, torch.randint(2, (2, 9))

    def theirs(*maps):
        each = [torchvision.ops.roi_align(level, list(windows + 0.5), 3, 1, samples, aligned=True) for level in maps]
        return torch.where(levels.view(-1, 1, 1, 1) == 0, *each).permute(0, 2, 3, 1).view(2, 9, 3, 3, 5)

    ours = with_gradients(lambda *maps: roi_align(Pyramid(maps), windows, levels, 3, samples), *maps)
    assert_close(ours, with_gradients(theirs, *maps), atol=1e-4, rtol=1e-4)


def test_sampling_puts_foreground_first_and_marks_what_it_cannot_fill():
    foreground, background = torch.tensor([[[1, 1, 1, 0, 0, 0]], [[0, 0, 0, 0, 1, 0]]]).bool()
    drawn = sample(foreground, background, torch.tensor([[5, 1, 7, 9, 2, 8]]), count=4, most_foreground=2)
    assert drawn.indices[drawn.valid].tolist() == [2, 0, 4]
    assert drawn.is_foreground.tolist() == [[True, True, False, False]]


@pytest.mark.parametrize("spacing", [1, 15, 15 << 14])
def test_every_candidate_and_pair_is_drawn_equally_often(spacing):
    """Neighbouring ids and consecutive seeds are the hard case for a hash."""
    trials, count, taken = 20_000, 40, 8
    keys = random_keys(torch.arange(count) * spacing, torch.arange(trials))
    drawn = torch.zeros(trials, count).scatter_(1, keys.topk(taken).indices, 1)
    together = drawn.T @ drawn
    rng = torch.full((count, count), taken * (taken - 1) / count / (count - 1)).fill_diagonal_(taken / count)
    deviations = (together - trials * rng) / (trials * rng * (1 - rng)).sqrt()
    assert deviations.abs().max() < 4.5
    assert 0.85 < deviations.std() < 1.15


def test_focal_loss_equals_torchvisions():
    logits, labels, counted = torch.randn(2, 30, 4) * 3, torch.randint(5, (2, 30)), torch.rand(2, 30) < 0.8

    def theirs(logits):
        each = torchvision.ops.sigmoid_focal_loss(logits, F.one_hot(labels, 5)[..., 1:].float(), 0.3, 1.5)
        return (each.sum(2) * counted).sum(1)

    ours = with_gradients(lambda logits: focal_loss(logits, labels, counted, 0.3, 1.5), logits)
    assert_close(ours, with_gradients(theirs, logits), atol=1e-4, rtol=1e-4)


def test_losses_are_normalised_within_each_group():
    sums, counts = torch.tensor([1.0, 3, 6, 0, 0, 0]), torch.tensor([1, 1, 2, 1, 0, 0])
    assert group_mean(sums, counts, 2).item() == pytest.approx((4 / 2 + 6 / 3 + 0) / 3)


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 4, 8), (3, 7, 7), (2, 13, 22)])
def test_winograd_equals_the_direct_convolution(shape, monkeypatch):
    monkeypatch.setattr(conv_winograd, "_FEWEST_CHANNELS", 0)
    monkeypatch.setattr(conv_winograd, "_FEWEST_TILES", 0)
    monkeypatch.setattr(conv_winograd, "_MOST_CELLS", 100)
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
    blocks = stage(config, number, stride=number - 1)
    x = torch.randn(2, blocks[0].convs[0].weight.shape[1], 6, 7)
    steps = stage_fused.Steps(conv_cudnn.conv, stage_fused.input_grad)
    assert_close(*stage_both_ways(blocks, x, steps, input_learns), atol=1e-3, rtol=1e-3)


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


@pytest.mark.parametrize("valid", [[[False, True], [True, False]], [[False, False]] * 2, [[True, True]] * 2])
def test_skipping_padding_changes_no_valid_row(valid):
    valid, inputs = torch.tensor(valid), torch.randn(2, 2, 3)
    assert_close(rows.on_valid_rows(torch.exp, valid, inputs)[valid], inputs.exp()[valid])
