"""Random samples of a fixed shape, drawn without a random generator.

Every candidate gets a key that is a hash of its id and its image's seed, and a sample is the candidates with the
highest keys. A draw therefore does not depend on padding, on the other images in the batch, or on earlier draws.
"""

from typing import NamedTuple

import torch
from torch import Tensor

BITS = (1 << 31) - 1
MULTIPLIERS = (0x45D9F3B, 0x2C1B3C6D)


class Sample(NamedTuple):
    """The sampled candidates. Each field is [B, count], with foreground first, then background, then padding."""

    indices: Tensor
    is_foreground: Tensor
    valid: Tensor


def random_keys(ids: Tensor, seeds: Tensor) -> Tensor:
    """Non-negative keys [B, N] for `ids` [N] and `seeds` [B]. Distinct ids get distinct keys, so there are no ties."""
    return _mix(_mix(ids & BITS) ^ _mix(seeds & BITS)[:, None]).int()


def uniform(count: int, seeds: Tensor) -> Tensor:
    """Return uniform random numbers in [0, 1), of shape [B, count], that depend only on `seeds` [B]."""
    return (random_keys(torch.arange(count, device=seeds.device), seeds) >> 7) / (1 << 24)  # float32 holds 24 bits


def _mix(x: Tensor) -> Tensor:
    # Each line permutes the 31-bit integers, and no product overflows 64 bits.
    x = (x ^ (x >> 16)) * MULTIPLIERS[0] & BITS
    x = (x ^ (x >> 15)) * MULTIPLIERS[1] & BITS
    return x ^ (x >> 16)


def sample(foreground: Tensor, background: Tensor, keys: Tensor, count: int, max_foreground: int) -> Sample:
    """Draw up to `max_foreground` of `foreground` [B, N], then fill up to `count` from `background` [B, N]."""
    count = min(count, keys.shape[1])
    pools = torch.stack([foreground, background & ~foreground], 1)
    drawn, indices = torch.where(pools, keys[:, None], -1).topk(count, dim=2)  # [B, 2, count]
    is_drawn = drawn >= 0
    is_drawn[:, 0, max_foreground:].fill_(False)
    valid, order = is_drawn.flatten(1).byte().sort(dim=1, descending=True, stable=True)
    valid, order = valid[:, :count].bool(), order[:, :count]
    return Sample(indices.flatten(1).gather(1, order), valid & (order < count), valid)
