"""Random samples of a fixed shape, drawn without a random generator.

Every candidate gets a key that is a hash of its identity and its image's seed, and a sample is the top of those keys.
A draw therefore does not depend on padding, on batch-mates, or on what was drawn before.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_BITS = (1 << 31) - 1


class Sample(NamedTuple):
    """Each is [B, count]. Foreground comes first, then background, then the slots that could not be filled."""

    indices: Tensor
    is_foreground: Tensor
    valid: Tensor


def random_keys(ids: Tensor, seeds: Tensor) -> Tensor:
    """Non-negative keys [B, N] for `ids` [N] and `seeds` [B]. Distinct ids get distinct keys, so there are no ties."""
    return _mix(_mix(ids & _BITS) ^ _mix(seeds & _BITS)[:, None]).int()


def uniform(count: int, seeds: Tensor) -> Tensor:
    """[B, count] numbers from 0 up to, but never reaching, 1."""
    return (random_keys(torch.arange(count, device=seeds.device), seeds) >> 7) / (1 << 24)  # as many bits as float32


def _mix(x: Tensor) -> Tensor:
    # Each line permutes the 31-bit integers, and no product overflows 64 bits.
    x = (x ^ (x >> 16)) * 0x45D9F3B & _BITS
    x = (x ^ (x >> 15)) * 0x2C1B3C6D & _BITS
    return x ^ (x >> 16)


def sample(foreground: Tensor, background: Tensor, keys: Tensor, count: int, most_foreground: int) -> Sample:
    """Draw up to `most_foreground` of `foreground` [B, N], then fill up to `count` from `background` [B, N]."""
    count = min(count, keys.shape[1])
    first, first_valid = _draw(foreground, keys, min(most_foreground, count))
    rest, rest_valid = _draw(background & ~foreground, keys, count)
    rank = torch.cat([first_valid.int() * 2, rest_valid.int()], 1)
    rank, order = rank.sort(dim=1, descending=True, stable=True)
    return Sample(torch.cat([first, rest], 1).gather(1, order[:, :count]), rank[:, :count] == 2, rank[:, :count] > 0)


def _draw(eligible: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    best, indices = torch.where(eligible, keys, -1).topk(count, dim=1)
    return indices, best >= 0
