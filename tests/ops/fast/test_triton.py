"""The Triton kernels: against their references on a GPU or in Triton's interpreter."""

# ruff: noqa: E402
import os
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import sigmoid_focal_loss

triton = pytest.importorskip("triton")

from rcnn_cli.config.merge import build
from rcnn_cli.config.parse import read_layers
from rcnn_cli.data.loading.collate import collate
from rcnn_cli.data.loading.examples import Example
from rcnn_cli.data.loading.to_device import ToDevice
from rcnn_cli.data.loading.transforms import resize_transform
from rcnn_cli.model.build import resnet_design
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops import conv
from rcnn_cli.ops.fast import conv_triton, roi_align_triton, stage_fused
from rcnn_cli.ops.kernels import Kernels
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.runtime.fast_paths import kernels_with
from rcnn_cli.runtime.process_state import on_gpu
from rcnn_cli.runtime.self_test import run_checks
from tests.support import CPU, ROOT, demo_config, random_batch, stage_both_ways, with_gradients

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
FAST, PLAIN = kernels_with(["triton"]), Kernels()


def boxes_of(*shape):
    corners = torch.randint(40, (*shape, 2))
    return torch.cat([corners, corners + torch.randint(1, 30, (*shape, 2))], -1).float().to(DEVICE)  # with exact ties


def flags(share, *shape):
    return (torch.rand(shape) < share).to(DEVICE)


@(pytest.mark.filterwarnings("ignore") if INTERPRETED else pytest.mark.gpu)
class TestAgainstReferences:
    @pytest.fixture(autouse=True)
    def _exact_float32(self):
        with nullcontext() if INTERPRETED else on_gpu(torch.device("cuda:0")):
            yield

    @pytest.mark.parametrize(("count", "real"), [(1, 1.0), (1500, 0.7), (70, 0.0)])
    def test_matching(self, count, real):
        inputs = boxes_of(1, count).expand(2, -1, -1), flags(0.8, 2, count), boxes_of(2, 16), flags(real, 2, 16)
        assert_close(FAST.match(*inputs), PLAIN.match(*inputs), atol=0, rtol=0)

    @pytest.mark.parametrize(("count", "real"), [(1, 1.0), (64, 1.0), (200, 0.8), (130, 0.02)])
    def test_nms(self, count, real):
        inputs = boxes_of(2, 2, count), flags(real, 2, 2, count), 0.25
        assert_close(FAST.nms(*inputs), PLAIN.nms(*inputs))

    def test_random_keys(self):
        ids, seeds = torch.randint(1 << 40, (1500,), device=DEVICE), torch.tensor([0, -7, (1 << 31) - 1], device=DEVICE)
        assert_close(FAST.random_keys(ids, seeds), PLAIN.random_keys(ids, seeds), atol=0, rtol=0)

    def test_nms_on_a_long_chain(self):
        chain = (torch.arange(150.0)[:, None] * torch.tensor([3, 0, 3, 0]) + torch.tensor([0, 0, 10, 10])).to(DEVICE)
        assert FAST.nms(chain, flags(1, 150), 0.5).tolist() == [True, False] * 75

    @pytest.mark.parametrize("limit", [0.5, 0.7, 0.3, 1 / 3])
    @pytest.mark.parametrize("nudge", [-1, 0, 1])
    def test_nms_rounds_as_a_division_does(self, limit, nudge):
        """Pairs whose IoU is the limit, or a float32 step or two from it."""
        if INTERPRETED and (limit, nudge) != (0.5, 0):
            pytest.skip("the interpreter rounds a fused multiply-add twice")
        limit = float(np.float32(limit) + nudge * np.spacing(np.float32(limit)))
        widths = torch.arange(1.0, 9 if INTERPRETED else 2000)
        pairs = torch.zeros(len(widths), 2, 4)
        pairs[..., 2], pairs[..., 3] = torch.stack([widths, widths * limit], 1), 3
        expected = box_ops.iou(pairs[:, 0], pairs[:, 1]) <= limit
        assert FAST.nms(pairs.to(DEVICE), flags(1, len(pairs), 2), limit)[:, 1].tolist() == expected.tolist()

    @pytest.mark.parametrize(
        ("bins", "samples", "channels", "tensor_cores"),
        [(7, 2, 24, True), (14, 0, 8, True), (3, 1, 130, True), (7, 2, 8, False)],
    )
    def test_roi_align(self, bins, samples, channels, tensor_cores, monkeypatch):
        monkeypatch.setattr(roi_align_triton, "_uses_tensor_cores", lambda _: tensor_cores)
        maps = [torch.randn(2, channels, 13 >> level, 19 >> level, device=DEVICE) for level in range(2)]
        windows, levels = boxes_of(2, 5) / 2.3 - 3, flags(0.5, 2, 5).long()
        windows[0, 0] = -0.5  # padding

        def pool(kernels, *maps):
            return kernels.roi_align(Pyramid(maps), windows, levels, bins, samples)

        assert_close(*(with_gradients(partial(pool, each), *maps) for each in (FAST, PLAIN)), atol=2e-4, rtol=1e-4)

    def test_all_who_read_a_pyramid_add_to_its_gradient(self):
        """Two pool, one pools in vain, and others read the maps whole, before and after."""
        maps = [torch.randn(1, 4, 12 >> level, 12 >> level, device=DEVICE) for level in range(2)]
        windows, levels = boxes_of(3, 1, 3) / 6, flags(0.5, 3, 1, 3).long()

        def read(kernels, *maps):
            pyramid = Pyramid(maps)
            before = pyramid.maps[0].sin().sum()
            first, _, last = (kernels.roi_align(pyramid, *where, 2, 1) for where in zip(windows, levels))
            return before + first * last + pyramid.maps[1].sum()

        assert_close(*(with_gradients(partial(read, each), *maps) for each in (FAST, PLAIN)), atol=1e-3, rtol=1e-3)

    @pytest.mark.parametrize("shape", [(2, 64, 6, 70), (1, 24, 5, 7)])
    def test_max_pool(self, shape):
        x = torch.randn(shape, device=DEVICE) - 2
        assert_close(FAST.max_pool(x), PLAIN.max_pool(x), atol=0, rtol=0)

    @pytest.mark.parametrize(("classes", "gamma"), [(1, 2.0), (7, 1.5), (3, 0)])
    def test_focal_loss(self, classes, gamma):
        logits = torch.randn(2, 400, classes, device=DEVICE) * 6
        logits[0, :2] = torch.tensor([[90.0], [-90]])
        truth = torch.randint(classes + 1, (2, 400), device=DEVICE), flags(0.8, 2, 400)

        def theirs(logits):
            targets = torch.nn.functional.one_hot(truth[0], classes + 1)[..., 1:].double()
            return (sigmoid_focal_loss(logits.double(), targets, 0.3, gamma).sum(2) * truth[1]).sum(1).float() / 1000

        ours = with_gradients(lambda logits: FAST.focal_loss(logits, *truth, 0.3, gamma) / 1000, logits)
        assert_close(ours, with_gradients(theirs, logits), atol=1e-7, rtol=1e-3)

    def test_a_lateral_connection(self):
        shapes = (2, 128, 6, 14), (64, 128, 1, 1), (64,), (2, 64, 3, 7)
        inputs = [torch.randn(shape, device=DEVICE) for shape in shapes]
        assert_close(*(with_gradients(way.lateral, *inputs) for way in (conv_triton, conv)), atol=1e-3, rtol=1e-3)

    def test_a_stage_of_products(self):
        config = build(*read_layers("e2e_faster_rcnn_R-50-FPN_1x"))
        blocks, x = resnet_design(config).stage(2, stride=1)[:2].to(DEVICE), torch.randn(1, 64, 10, 14, device=DEVICE)
        steps = conv_triton.steps(stage_fused.Steps(conv.conv, stage_fused.input_grad))
        assert_close(*stage_both_ways(blocks, x, steps), atol=2e-3, rtol=1e-3)

    @pytest.mark.parametrize("conventions", ["detectron", "torchvision", "detectron2"])
    def test_feeding(self, conventions):
        """A picture to enlarge, one to shrink, one that keeps a side, and one that a loader has resized to floats."""
        order = "BGR" if conventions == "detectron" else "RGB"
        config, rng = demo_config({"MODEL.CONVENTIONS": conventions, "PIXEL_ORDER": order}), np.random.default_rng(0)
        rule, examples = config.conventions.resize, []
        for size in ((9, 7), (23, 17), (21, 12)):
            pixels = rng.integers(256, size=(*size[::-1], 3), dtype=np.uint8)
            examples.append(Example(pixels, False, resize_transform(np.array(size), 12, 20, rule)))
        to = examples[1].transform
        examples.append(Example(rng.integers(256, size=(*to.size[::-1], 3)).astype("f"), True, to))
        ours, theirs = (
            ToDevice(config, torch.device(DEVICE), in_triton=way)(collate(examples, (22, 14))) for way in (1, 0)
        )
        assert_close(ours[1:], theirs[1:])
        levels = (ours.pixels - theirs.pixels).abs() * 58  # where a level is rounded, a tie may go either way
        assert levels.max() < (1.1 if rule == "eight_bit" else 0.01)
        assert (levels > 0.01).float().mean() < 0.02

    def test_a_whole_step(self):
        from rcnn_cli.model.build import build_detector

        config = demo_config({"TRAIN.SCALES": (64,), "TRAIN.BATCH_SIZE_PER_IM": 4, "TRAIN.RPN_PRE_NMS_TOP_N": 40})
        model, batch = build_detector(config).to(DEVICE), random_batch(config, device=torch.device(DEVICE))
        assert_close(
            model.with_kernels(FAST).losses(batch), model.with_kernels(PLAIN).losses(batch), atol=1e-4, rtol=1e-3
        )


def test_the_kernels_agree_with_their_references_in_the_interpreter():
    """It has to be chosen before Triton is imported, hence another process."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-rs",
        "-p",
        "no:cacheprovider",
        f"{__file__}::TestAgainstReferences",
    ]
    ran = subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-4000:]
    assert "there is no GPU" not in ran.stdout


@pytest.mark.slow
def test_the_self_test_passes_what_works_and_goes_on_past_what_does_not(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    faults = run_checks(CPU, torch.float32, ("cudnn", "triton", "products"), {})
    assert "cudnn_convolution_relu" in faults["cudnn"]  # a CPU has none
    assert faults["triton"] == ""
    assert "products" not in faults  # which needs both
