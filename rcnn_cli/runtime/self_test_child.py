"""The self-test's child process. It checks a device against the CPU, and each fast path against its reference."""

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rcnn_cli.config.merge import build
from rcnn_cli.config.parse import read_layers
from rcnn_cli.config.schema import Config
from rcnn_cli.data.loading.collate import HostBatch, collate
from rcnn_cli.data.loading.examples import Example
from rcnn_cli.data.loading.to_device import ToDevice
from rcnn_cli.data.loading.transforms import resize_transform
from rcnn_cli.data.segmentation import MASK_SIDE
from rcnn_cli.model.build import build_detector, resnet_design
from rcnn_cli.model.detector import Detector
from rcnn_cli.model.layers import KernelModule
from rcnn_cli.ops.conv import Geometry
from rcnn_cli.ops.kernels import Kernels
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.runtime.cuda_graphs import Graphs
from rcnn_cli.runtime.fast_paths import kernels_with
from rcnn_cli.runtime.process_state import on_gpu
from rcnn_cli.structures import Batch

Make = Callable[..., Tensor]  # makes a random tensor of a given shape, with the device and dtype under test
Work = Callable[[Kernels], Sequence[Tensor]]


class TooSlow(Exception):
    """A fast path gives the right answer, but gains nothing on this card."""


def agree(what: str, both: Iterable[Sequence[Tensor]], tolerance: float, reference: str = "the plain path") -> None:
    """Raise `ArithmeticError` if outputs differ by more than the relative error `tolerance`.

    `both` yields two sequences: the outputs under test, then those of the reference.
    """
    for ours, theirs in zip(*both, strict=True):
        theirs = theirs.to(ours.device).float()
        error = ((ours.float() - theirs).norm() / theirs.norm().clamp(min=1e-12)).item()
        if not error <= tolerance:
            raise ArithmeticError(f"{what} differs from {reference} by {error:.2g} of its size")


def _with_gradients(function: Callable[..., Tensor], *inputs: Tensor, weights: Sequence[Tensor] = ()) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    grad = output.detach() / 256  # a weight's gradient sums this over a real batch's cells, and must still fit fp16
    return [output.detach(), *torch.autograd.grad(output, [*leaves, *weights], grad)]


def _maps(make: Make, images: int, channels: int, height: int, width: int) -> Tensor:
    return make(images, height, width, channels).permute(0, 3, 1, 2)


def _boxes(device: torch.device, *shape: int) -> Tensor:
    corners = torch.rand(*shape, 2, device=device) * 100
    return torch.cat([corners, corners + 4 + torch.rand_like(corners) * 60], -1)


def _config(name: str, settings: dict[str, object]) -> Config:
    return build(*read_layers(name), {"MODEL.NUM_CLASSES": 4, "TRAIN.IMS_PER_BATCH": 2, **settings})


def _host_batch(seed: int) -> HostBatch:
    rng = np.random.default_rng(seed)

    def example() -> Example:
        pixels, corners = rng.integers(256, size=(64, 80, 3), dtype=np.uint8), rng.uniform(0, 30, (3, 2))
        boxes = np.hstack([corners, corners + rng.uniform(8, 30, (3, 2))]).astype(np.float32)
        masks = np.tri(MASK_SIDE, dtype=np.uint8)[None].repeat(3, 0) * np.uint8(255)
        transform = resize_transform(np.array([80, 64]), 128, 160, "eight_bit")
        return Example(
            pixels, False, transform, seed, gt_boxes=boxes, gt_labels=np.arange(1, 4), gt_masks=masks, gt_extents=boxes
        )

    return collate([example(), example()], (160, 128))


def _step(model: Detector, batch: Batch) -> tuple[Tensor, ...]:
    """The losses, the gradient of each part of the model, and the best detection's score."""
    losses = torch.stack(list(model.losses(batch).values()))
    parts = [[weight for weight in part.parameters() if weight.requires_grad] for part in model.children()]
    gradients = iter(torch.autograd.grad(losses.sum(), [weight for part in parts for weight in part]))
    by_part = [torch.cat([next(gradients).flatten() for _ in part]) for part in parts]
    with torch.no_grad():
        return losses.detach(), *by_part, model.detect(batch).scores[:, 0]


def check_step(_: Kernels, make: Make) -> None:
    """Compare a Mask R-CNN training step on the device with the CPU's, using both fixed and adaptive RoIAlign.

    It keeps few proposals, so that rounding is unlikely to reorder them.
    """
    settings = {"MODEL.MASK_ON": True, "MRCNN.ROI_XFORM_SAMPLING_RATIO": 0, "TEST.SCORE_THRESH": 0.0}
    config = _config("demo", settings | {"TRAIN.RPN_POST_NMS_TOP_N": 8, "TRAIN.JITTERED_BOXES": 32})
    both = [
        _step(build_detector(config).to(device), ToDevice(config, device)(_host_batch(0)))
        for device in (make(1).device, torch.device("cpu"))
    ]
    agree("a training step", both, 0.05, "the CPU's")


def _compare(what: str, work: Work, fast: Kernels, others: Kernels, most_slowdown: float) -> None:
    """Check that `fast` agrees with the reference, is deterministic, and is not too slow compared with `others`.

    cuDNN's fused calls ignore `cudnn.deterministic`, and on some GPUs they have only slow algorithms.
    """
    outputs = work(fast)
    agree(what, (outputs, work(Kernels())), 0.1)  # loose, as rounding can flip a ReLU and so a whole gradient term
    if not all(map(torch.equal, outputs, work(fast))):
        raise ArithmeticError(f"{what} does not repeat exactly")
    if outputs[0].is_cuda:
        # Alternate the two and take each one's best time, so that other programs on the GPU affect the ratio little.
        times = np.min([[_seconds(work, kernels) for kernels in (fast, others)] for _ in range(8)], 0)
        (queued, ours), (_, theirs) = times
        # Time that goes mostly on launching kernels is excused, since a CUDA graph removes it.
        if ours > most_slowdown * theirs and ours > 1.5 * queued:
            raise TooSlow(f"{what} takes {ours / theirs:.1f} times as long")


def _seconds(work: Work, kernels: Kernels) -> tuple[float, float]:
    """Return the seconds until `work` is queued on the GPU, and until it has finished."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    work(kernels)
    queued = time.perf_counter()
    torch.cuda.synchronize()
    return queued - start, time.perf_counter() - start


def _sizes(make: Make) -> list[tuple[int, int, int]]:
    """Return the (batch size, height, width) of the stride-8 feature maps to test.

    cuDNN picks its engine by size, so a GPU is also tested at the size of a real batch.
    """
    if not make(1).is_cuda:
        return [(2, 6, 10)]
    is_small = torch.cuda.get_device_properties(make(1).device).total_memory < 7e9
    return [(2, 12, 18), (3 if is_small else 8, 100, 168)]


def _check_stage(fast: Kernels, others: Kernels, make: Make) -> None:
    """Check the first two blocks of ResNet-50's res3, forward and backward."""
    blocks = resnet_design(_config("e2e_faster_rcnn_R-50-FPN_1x", {})).stage(3, stride=2)[:2].to(make(1).device)
    for bias in (buffer for name, buffer in blocks.named_buffers() if name.endswith("bias")):
        bias.normal_(std=0.3)

    def work(x: Tensor, kernels: Kernels) -> list[Tensor]:
        for part in (module for module in blocks.modules() if isinstance(module, KernelModule)):
            part.kernels = kernels
        return _with_gradients(blocks, x, weights=list(blocks.parameters()))

    for images, height, width in _sizes(make):
        x = _maps(make, images, 256, 2 * height, 2 * width)
        _compare("a ResNet stage", partial(work, x), fast, others, most_slowdown=1.1 if images > 2 else torch.inf)


def check_convolutions(fast: Kernels, make: Make) -> None:
    def work(inputs: Sequence[Tensor], stride: int, kernels: Kernels) -> list[Tensor]:
        x, weight, _ = inputs
        # With no skip connection, cuDNN adds 0 times the output buffer's old contents. To expose that, fill the
        # memory that the allocator will reuse with NaN.
        litter = [
            x.new_full((len(x), len(weight), x.shape[2] // stride, x.shape[3] // stride), torch.nan) for _ in "12"
        ]
        del litter
        geometry = Geometry((stride, stride), (weight.shape[2] // 2,) * 2, (1, 1), 1)
        return _with_gradients(lambda weight, bias: kernels.conv(x, weight, bias, geometry, None, True), *inputs[1:])

    for images, height, width in _sizes(make):
        for channels, outputs, size, stride, zoom in ((3, 64, 7, 2, 4), (256, 256, 3, 1, 1)):  # the stem, and a head
            weight = _maps(make, outputs, channels, size, size) / size / channels**0.5
            inputs = _maps(make, images, channels, zoom * height, zoom * width), weight, make(outputs)
            limit = 1.5 * stride if images > 2 else torch.inf  # a slower stem is fine if other layers gain
            _compare("a convolution", partial(work, inputs, stride), fast, Kernels(), limit)
    _check_stage(fast, Kernels(), make)


def check_products(fast: Kernels, make: Make) -> None:
    for channels, outputs in ((64, 256), (256, 64)):  # each has a tiling of its own
        weight = _maps(make, outputs, channels, 1, 1) / channels**0.5
        inputs = _maps(make, 2, channels, 6, 10), weight, make(outputs), _maps(make, 2, outputs, 3, 5)
        agree("a lateral connection", (_with_gradients(each.lateral, *inputs) for each in (fast, Kernels())), 0.02)
    _check_stage(fast, kernels_with(["cudnn"]), make)


def check_triton(fast: Kernels, make: Make) -> None:
    like, both = make(1), (fast, Kernels())
    boxes, objects = _boxes(like.device, 2, 300), _boxes(like.device, 2, 16)
    valid, gt_valid = (torch.rand(each.shape[:2], device=like.device) < 0.8 for each in (boxes, objects))
    agree("matching", (each.match(boxes, valid, objects, gt_valid) for each in both), 1e-6)
    ids, seeds = torch.randint(1 << 40, (2, 20), device=like.device)
    agree("the sampling's hash", ([each.random_keys(ids, ~seeds)] for each in both), 0)
    agree("NMS", ([each.nms(boxes, valid, 0.5)] for each in both), 0)

    maps = [_maps(make, 2, 256, 20 >> level, 28 >> level) for level in range(2)]
    levels = torch.randint(2, (2, 12), device=like.device)
    windows = boxes[:, :12] / (4 << levels)[..., None]

    def pool(kernels: Kernels, *maps: Tensor) -> Tensor:
        """Pool as the RPN, a box head and an adaptive mask head do. Their gradients accumulate in one buffer."""
        pyramid, readers = Pyramid(maps), ((3, 1), (7, 2), (14, 0))
        return torch.cat([kernels.roi_align(pyramid, windows, levels, *reader).flatten() for reader in readers])

    agree("RoIAlign", (_with_gradients(partial(pool, each), *maps) for each in both), 0.02)
    features = _maps(make, 2, 64, 9, 14)
    agree("max pooling", ([each.max_pool(features)] for each in both), 0)

    logits, labels = 3 * make(2, 300, 4), torch.randint(5, (2, 300), device=like.device)
    losses = [lambda logits, each=each: each.focal_loss(logits, labels, valid, 0.25, 2.0) for each in both]
    agree("the focal loss", (_with_gradients(loss, logits) for loss in losses), 0.02)

    ways = (ToDevice(_config("demo", {}), like.device, like.dtype, in_triton) for in_triton in (True, False))
    agree("a resized picture", ([to_device(_host_batch(0)).pixels] for to_device in ways), 0.02)


def check_graphs(fast: Kernels, make: Make) -> None:
    """A small detector's losses, gradients and detections, replayed on other data than it was captured on."""
    like, config = make(1), _config("e2e_faster_rcnn_R-50-FPN_1x", _SMALL)
    step = partial(_step, build_detector(config).to(like.device).with_kernels(fast))
    to_device, graphs = ToDevice(config, like.device, like.dtype), Graphs(step, like.device)
    for seed in range(3):
        batch = to_device(_host_batch(seed))
        agree("a replayed step", (graphs(batch), step(batch)), 0.02)
    if graphs.failed:
        raise RuntimeError("a step could not be captured")


_SMALL = {"MODEL.CONV_BODY": "FPN.add_fpn_ResNet18_conv5_body", "PIXEL_STDS": (58.0,) * 3, "TEST.SCORE_THRESH": 0.0}
CHECKS = {
    "step": check_step,
    "cudnn": check_convolutions,
    "triton": check_triton,
    "products": check_products,
    "graphs": check_graphs,
}


def main(device: str, dtype: str, already_passed: str, *checks: str) -> None:
    torch.manual_seed(0)
    make = partial(torch.randn, device=device, dtype=getattr(torch, dtype.removeprefix("torch.")))
    passed = already_passed.split(",")
    with on_gpu(torch.device(device)) if device.startswith("cuda") else nullcontext():
        for check in checks:
            CHECKS[check](kernels_with([*passed, check]), make)
            passed.append(check)
            print(f"passed {check}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
