"""Gathering examples into one batch on the host, padded to fixed shapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rcnn_cli.data.dataset import Array
from rcnn_cli.data.loading.examples import ROW_FIELDS, Example
from rcnn_cli.data.loading.transforms import Transform
from rcnn_cli.messages import RunError


class HostBatch(NamedTuple):
    """A batch on the host, in as few bytes as will do."""

    images: list[Tensor]
    are_resized: list[bool]
    transforms: list[Transform]
    canvas: tuple[int, int]
    fields: dict[str, Any]  # those of a `Batch` but `pixels`, as arrays


def collate(examples: Sequence[Example], canvas: tuple[int, int]) -> HostBatch:
    transforms = [example.transform for example in examples]
    if len({frozenset(example.extras) for example in examples}) > 1:
        raise RunError("`augment` must give every image the same `extras`, even one with no objects.")
    fields = {
        "sizes": np.array([each.size for each in transforms], np.float32),
        "original_sizes": np.array([each.original_size for each in transforms], np.float32),
        "scales": np.array([each.scale for each in transforms], np.float32),
        "seeds": np.array([example.seed for example in examples], np.int64),
        "has_proposal": _real_rows([example.proposals for example in examples]),
        "gt_valid": _real_rows([example.gt_boxes for example in examples]),
        **{name: _padded([getattr(example, name) for example in examples]) for name in ROW_FIELDS},
        "extras": {name: _padded([example.extras[name] for example in examples]) for name in examples[0].extras},
    }
    images = [torch.from_numpy(example.pixels) for example in examples]
    return HostBatch(images, [example.is_resized for example in examples], transforms, canvas, fields)


def _real_rows(lists: Sequence[Array]) -> Array:
    """Which rows are not padding. The lists are padded to a power of two, so that few shapes occur."""
    lengths = np.array([len(rows) for rows in lists])
    real: Array = np.arange(max(16, 1 << int(lengths.max() - 1).bit_length())) < lengths[:, None]
    return real


def _padded(lists: Sequence[Array]) -> Array:
    real = _real_rows(lists)
    longest = max(lists, key=len)  # an empty list may not have the others' shape or type
    stacked = np.zeros((*real.shape, *longest.shape[1:]), longest.dtype)
    stacked[real] = np.concatenate([rows for rows in lists if len(rows)] or [longest])
    return stacked
