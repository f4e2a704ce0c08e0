"""Random keys for sampling, in Triton. The reference implementation is `random_keys` in ops/sampling.py.

This takes one launch, where the reference makes thirty-four passes over 64-bit numbers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rcnn_cli.ops import sampling

BLOCK = 1024
_BITS = tl.constexpr(sampling.BITS)
_FIRST, _SECOND = map(tl.constexpr, sampling.MULTIPLIERS)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _FIRST & _BITS
    x = (x ^ (x >> 15)) * _SECOND & _BITS
    return x ^ (x >> 16)


@triton.jit(do_not_specialize=["count"])
def keys_kernel(ids: tl.tensor, seeds: tl.tensor, keys: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """One program hashes a block of the ids for one image."""
    image, places = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mixed = _mix(tl.load(ids + places, places < count, 0) & _BITS) ^ _mix(tl.load(seeds + image) & _BITS)
    tl.store(keys + image * count + places, _mix(mixed), places < count)


def random_keys(ids: Tensor, seeds: Tensor) -> Tensor:
    keys = ids.new_empty(len(seeds), len(ids), dtype=torch.int32)
    keys_kernel[triton.cdiv(len(ids), BLOCK), len(seeds)](ids.contiguous(), seeds.contiguous(), keys, len(ids), BLOCK)
    return keys
