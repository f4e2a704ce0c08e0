"""The Triton kernels: against their twins on a GPU or in Triton's interpreter, and compiled for each kind of card."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

triton = pytest.importorskip("triton")

from rcnn_cli.engine.levers import kernels_with  # noqa: E402
from rcnn_cli.engine.self_test import run_trials  # noqa: E402
from rcnn_cli.ops import matching_triton, nms_triton, roi_align_triton  # noqa: E402
from rcnn_cli.ops.kernels import Kernels  # noqa: E402
from rcnn_cli.ops.pyramid import Pyramid  # noqa: E402
from tests.support import CPU, ROOT, demo_config, random_batch  # noqa: E402

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
FAST, PLAIN = kernels_with(["triton"]), Kernels()


def boxes_of(*shape):
    corners = torch.randint(40, (*shape, 2))
    return torch.cat([corners, corners + torch.randint(1, 30, (*shape, 2))], -1).float().to(DEVICE)  # with exact ties


def flags(share, *shape):
    return (torch.rand(shape) < share).to(DEVICE)


@(pytest.mark.filterwarnings("ignore") if INTERPRETED else pytest.mark.gpu)
class TestAgainstTwins:
    @pytest.mark.parametrize(("count", "real"), [(1, 1.0), (1500, 0.7), (70, 0.0)])
    def test_matching(self, count, real):
        inputs = boxes_of(1, count).expand(2, -1, -1), flags(0.8, 2, count), boxes_of(2, 16), flags(real, 2, 16)
        assert_close(FAST.match(*inputs), PLAIN.match(*inputs), atol=0, rtol=0)

    @pytest.mark.parametrize(("count", "real"), [(1, 1.0), (64, 1.0), (200, 0.8), (130, 0.02)])
    def test_nms(self, count, real):
        inputs = boxes_of(2, 2, count), flags(real, 2, 2, count), 0.25
        assert_close(FAST.nms(*inputs), PLAIN.nms(*inputs))

    def test_nms_on_a_long_chain(self):
        chain = (torch.arange(150.0)[:, None] * torch.tensor([3, 0, 3, 0]) + torch.tensor([0, 0, 10, 10])).to(DEVICE)
        assert FAST.nms(chain, flags(1, 150), 0.5).tolist() == [True, False] * 75

    @pytest.mark.parametrize(("bins", "samples", "channels"), [(7, 2, 24), (14, 0, 8), (3, 1, 130)])
    def test_roi_align(self, bins, samples, channels):
        pyramid = Pyramid.of([torch.randn(2, channels, 13 >> level, 19 >> level, device=DEVICE) for level in range(2)])
        windows, levels = boxes_of(2, 5) / 2.3 - 3, flags(0.5, 2, 5).long()
        windows[0, 0] = -0.5  # padding
        results = []
        for kernels in (FAST, PLAIN):
            table = pyramid.table.clone().requires_grad_()
            pooled = kernels.roi_align(pyramid._replace(table=table), windows, levels, bins, samples)
            results.append([pooled, *torch.autograd.grad(pooled, table, pooled.detach().cos())])
        assert_close(*results, atol=2e-4, rtol=1e-4)

    def test_a_whole_step(self):
        from rcnn_cli.model.building import build_detector

        config = demo_config({"TRAIN.SCALES": (64,), "TRAIN.BATCH_SIZE_PER_IM": 4, "TRAIN.RPN_PRE_NMS_TOP_N": 40})
        model, batch = build_detector(config).to(DEVICE), random_batch(config, device=torch.device(DEVICE))
        assert_close(model.use(FAST).losses(batch), model.use(PLAIN).losses(batch), atol=1e-4, rtol=1e-3)


def test_the_kernels_agree_with_their_twins_in_the_interpreter():
    """It has to be chosen before Triton is imported, hence another process."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::TestAgainstTwins"]
    ran = subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-4000:]
    assert "skipped" not in ran.stdout


def test_the_self_test_passes_what_works_and_goes_on_past_what_does_not(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    faults = run_trials(CPU, torch.float32, ("cudnn", "triton"))
    assert "cudnn_convolution_relu" in faults["cudnn"]  # a CPU has none
    assert faults["triton"] == ""


def variants(dtype):
    """Each kernel with its arguments' types, its constants and its options."""
    for ties in (False, True):
        types = ["*fp32", "*u1", "*fp32", "*u1", "*fp32", "*i64", "*u1", "*fp32", "i32", "i32", "i32"]
        yield matching_triton.match_kernel, types, [ties, matching_triton.BLOCK], {}
    yield (
        nms_triton.nms_kernel,
        ["*fp32", "*u1", "*u1", "i32", "fp32"],
        [nms_triton.BLOCK],
        {"num_warps": nms_triton.WARPS},
    )
    types = [f"*{dtype}", "*i64", "*fp32", "*i64", f"*{dtype}", "i32"]
    for bins, samples, channels in ((7, 2, 256), (14, 0, 1024)):
        constants = [bins, samples, channels, roi_align_triton.channel_block(channels, 4 if dtype == "fp32" else 2)]
        yield roi_align_triton.pool_kernel, types, constants, {"num_warps": roi_align_triton.WARPS}
        yield roi_align_triton.unpool_kernel, [*types, "i32"], constants, {"num_warps": roi_align_triton.WARPS}


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [(80, "bf16"), (86, "fp16"), (90, "bf16"), (120, "bf16"), pytest.param(86, "fp32", marks=pytest.mark.slow)],
)
def test_each_kernel_compiles_within_the_shared_memory_of_any_card(capability, dtype):
    from triton.backends.compiler import GPUTarget

    for kernel, types, constants, options in variants(dtype):
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        aligned = {(place,): [["tt.divisibility", 16]] for place, kind in enumerate(types) if kind.startswith("*")}
        source = triton.compiler.ASTSource(
            kernel, signature, dict(zip(kernel.arg_names[len(types) :], constants)), aligned
        )
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options | {"num_stages": 1})
        assert compiled.metadata.shared <= 99 * 1024, kernel
