"""Gathering examples into one batch on the host, padded to fixed shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rcnn_cli.data.dataset import Array
from rcnn_cli.data.loading.examples import Example
from rcnn_cli.data.loading.transforms import Transform


class HostBatch(NamedTuple):
    """A batch on the host, in as few bytes as will do."""

    pictures: list[Tensor]
    are_resized: list[bool]
    transforms: list[Transform]
    canvas: tuple[int, int]
    rest: list[Array]  # the fields of `Batch` after `pixels`


def collate(examples: Sequence[Example], canvas: tuple[int, int]) -> HostBatch:
    transforms = [example.transform for example in examples]
    original_sizes, sizes, scales = (np.array(column, np.float32) for column in zip(*transforms))
    seeds = np.array([example.seed for example in examples], np.int64)
    proposals, has_proposal = _stacked([example.proposals for example in examples])
    gt_boxes, gt_valid = _stacked([example.boxes for example in examples])
    gt_labels, _ = _stacked([example.labels for example in examples])
    gt_masks, _ = _stacked([example.masks for example in examples])
    gt_extents, _ = _stacked([example.mask_extents for example in examples])
    rest: list[Array] = [sizes, original_sizes, scales, seeds, proposals, has_proposal]
    rest += [gt_boxes, gt_labels, gt_valid, gt_masks, gt_extents]
    pictures = [torch.from_numpy(example.pixels) for example in examples]
    return HostBatch(pictures, [example.is_resized for example in examples], transforms, canvas, rest)


def _stacked(lists: Sequence[Array]) -> tuple[Array, Array]:
    """Padded to a power of two, so that few shapes occur; and which rows are real."""
    lengths = np.array([len(rows) for rows in lists])
    valid = np.arange(max(16, 1 << int(lengths.max() - 1).bit_length())) < lengths[:, None]
    stacked = np.zeros((*valid.shape, *lists[0].shape[1:]), lists[0].dtype)
    stacked[valid] = np.concatenate(lists)
    return stacked, valid
