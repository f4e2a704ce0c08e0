"""The fast paths: which of them a device may support, and the kernels that each one swaps in.

The `graphs` fast path swaps no kernel: see cuda_graphs.py.
"""

import importlib.util
import platform
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F

from rcnn_cli.ops import rows
from rcnn_cli.ops.fast import attention_cpu, conv_cudnn, conv_winograd, depthwise_cpu, linear_onednn, stage_fused
from rcnn_cli.ops.kernels import Function, Kernels

# The fast paths that each one depends on. The reference NMS synchronises with the host, which a CUDA graph cannot do.
NEEDS = {"products": ("cudnn", "triton"), "graphs": ("triton",)}
_SUBSTITUTES: dict[str, tuple[Function, Function]] = {
    "attention": (F.scaled_dot_product_attention, attention_cpu.attention),
    "depthwise": (F.conv2d, depthwise_cpu.conv2d),
    "onednn": (F.linear, linear_onednn.linear),
}


def cpu_fast_paths(dtype: torch.dtype) -> tuple[str, ...]:
    has_onednn = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
    of_onednn = {torch.float32: ("onednn", "winograd", "depthwise"), torch.bfloat16: ("attention", "depthwise")}
    return ("rows", *of_onednn.get(dtype, ())) if has_onednn else ("rows",)


def gpu_fast_paths(device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """Return the fast paths that this GPU may support. Each must still pass its self-test."""
    capability = torch.cuda.get_device_capability(device)
    if capability < (7, 5) or not importlib.util.find_spec("triton"):
        return ("cudnn",)
    if capability < (8, 0) or dtype == torch.float32:  # Triton's products would not run on tensor cores
        return ("cudnn", "triton", "graphs")
    return ("cudnn", "triton", "products", "graphs")


def kernels_with(fast_paths: Sequence[str]) -> Kernels:
    kernels = Kernels(substitutes=tuple(pair for name, pair in _SUBSTITUTES.items() if name in fast_paths))
    if "rows" in fast_paths:
        kernels = kernels._replace(on_rows=rows.on_valid_rows)
    if "winograd" in fast_paths:
        kernels = kernels._replace(conv=conv_winograd.conv)
    if "onednn" in fast_paths:
        kernels = kernels._replace(linear=linear_onednn.linear)
    if "cudnn" in fast_paths:
        kernels = kernels._replace(conv=conv_cudnn.conv)
    steps = stage_fused.Steps(kernels.conv, stage_fused.input_grad)
    if "triton" in fast_paths:  # imported here, as not every platform has Triton
        from rcnn_cli.ops.fast import (
            focal_loss_triton,
            matching_triton,
            nms_triton,
            pool_triton,
            roi_align_triton,
            sampling_triton,
        )

        kernels = kernels._replace(
            focal_loss=focal_loss_triton.focal_loss,
            match=matching_triton.match,
            max_pool=pool_triton.max_pool,
            nms=nms_triton.nms,
            random_keys=sampling_triton.random_keys,
            roi_align=roi_align_triton.roi_align,
        )
    if "products" in fast_paths:
        from rcnn_cli.ops.fast import conv_triton

        kernels, steps = kernels._replace(lateral=conv_triton.lateral), conv_triton.steps(steps)
    if "cudnn" in fast_paths or "products" in fast_paths:
        kernels = kernels._replace(stage=partial(stage_fused.stage, steps))
    return kernels
