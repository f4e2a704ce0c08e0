"""Attention in bf16 on a CPU, where PyTorch's fused kernel is no faster than in float32.

Two plain matrix products do use the bf16 instructions. Done a head at a time, so that the scores stay in the cache,
they take 0.4 of the time, forward and backward.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_TOKENS = range(256, 4097)  # with fewer, the loop costs more than it gains; with more, the scores take too much memory


def attention(query: Tensor, key: Tensor, value: Tensor, *options: Any, **named: Any) -> Tensor:
    """`F.scaled_dot_product_attention`, which still does whatever has a mask, dropout or a scale of its own."""
    has_options = bool(options) or any(
        option is not None and (name in ("attn_mask", "scale") or option) for name, option in named.items()
    )
    are_alike = query.dtype == key.dtype == value.dtype and query.shape == key.shape and query.ndim == 4
    if has_options or not are_alike or query.shape[2] not in _TOKENS:
        return F.scaled_dot_product_attention(query, key, value, *options, **named)
    heads = zip((query * query.shape[3] ** -0.5).flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1))
    return torch.stack([(q @ k.mT).softmax(1) @ v for q, k, v in heads]).view(*query.shape[:3], -1)
