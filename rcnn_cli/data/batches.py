"""Examples gathered into tensors of fixed shapes, first on the host and then on the device."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array
from rcnn_cli.data.examples import Example
from rcnn_cli.data.resize import Fit, interpolate


class Batch(NamedTuple):
    """What the model is given. Boxes here are in each picture's own pixels. Inference reads no ground truth."""

    pixels: Tensor  # [B, 3, H, W] channels last, normalised; each image is at the top left of the canvas
    sizes: Tensor  # [B, 2], resized
    own_sizes: Tensor  # [B, 2]
    scales: Tensor  # [B, 2]
    seeds: Tensor  # [B]
    proposals: Tensor  # [B, P, 4], the stored ones
    has_proposal: Tensor  # [B, P]
    gt_boxes: Tensor  # [B, G, 4]
    gt_labels: Tensor  # [B, G]
    gt_valid: Tensor  # [B, G]
    gt_masks: Tensor  # [B, G, S, S], drawn over...
    gt_extents: Tensor  # [B, G, 4]

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(*map(change, self))

    def rows(self, start: int, stop: int) -> Self:
        return self.map(lambda tensor: tensor[start:stop])


class Packed(NamedTuple):
    """A batch on the host, in as few bytes as will do."""

    pictures: list[Tensor]
    are_resized: list[bool]
    fits: list[Fit]
    canvas: tuple[int, int]
    rest: list[Array]  # the fields of `Batch` after `pixels`


def pack(examples: Sequence[Example], canvas: tuple[int, int]) -> Packed:
    fits = [example.fit for example in examples]
    own_sizes, sizes, scales = (np.array(column, np.float32) for column in zip(*fits))
    seeds = np.array([example.seed for example in examples], np.int64)
    proposals, has_proposal = _stacked([example.proposals for example in examples])
    gt_boxes, gt_valid = _stacked([example.boxes for example in examples])
    gt_labels, _ = _stacked([example.labels for example in examples])
    gt_masks, _ = _stacked([example.masks for example in examples])
    gt_extents, _ = _stacked([example.mask_extents for example in examples])
    rest: list[Array] = [sizes, own_sizes, scales, seeds, proposals, has_proposal]
    rest += [gt_boxes, gt_labels, gt_valid, gt_masks, gt_extents]
    pictures = [torch.from_numpy(example.pixels) for example in examples]
    return Packed(pictures, [example.is_resized for example in examples], fits, canvas, rest)


def _stacked(lists: Sequence[Array]) -> tuple[Array, Array]:
    """Padded to a power of two, so that few shapes occur; and which rows are real."""
    lengths = np.array([len(rows) for rows in lists])
    valid = np.arange(max(16, 1 << int(lengths.max() - 1).bit_length())) < lengths[:, None]
    stacked = np.zeros((*valid.shape, *lists[0].shape[1:]), lists[0].dtype)
    stacked[valid] = np.concatenate(lists)
    return stacked, valid


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # which is from another pool than the stream that graphs run on


class Feeder:
    """Sends a packed batch to the device, which enlarges, normalises and pads the pictures."""

    def __init__(
        self, config: Config, device: torch.device, dtype: torch.dtype = torch.float32, in_triton: bool = False
    ) -> None:
        self.device, self.dtype, self.rule = device, dtype, config.conventions.resize
        self.in_triton = in_triton
        self.is_bgr = config.PIXEL_ORDER == "BGR"
        self.mean = torch.tensor(config.PIXEL_MEANS[0][0], dtype=torch.float32, device=device)
        self.std = torch.tensor(config.PIXEL_STDS, dtype=torch.float32, device=device)

    def __call__(self, packed: Packed) -> Batch:
        canvas = torch.empty(len(packed.pictures), *packed.canvas[::-1], 3, dtype=self.dtype, device=self.device)
        rest = (self._fill_in_triton if self.in_triton else self._fill)(canvas, packed)
        return Batch(canvas.permute(0, 3, 1, 2), *rest)

    def _fill(self, canvas: Tensor, packed: Packed) -> list[Tensor]:
        """Draw the pictures on `canvas` [B, H, W, 3]. Gives the batch's other fields, on the device."""
        _, sent = self._send([*packed.pictures, *map(torch.from_numpy, packed.rest)])
        for place, picture, is_resized, to in zip(canvas.zero_(), sent, packed.are_resized, packed.fits):
            picture = picture.flip(2) if self.is_bgr else picture
            picture = picture if is_resized else interpolate(picture, to, self.rule)
            torch.div(picture - self.mean, self.std, out=place[: len(picture), : picture.shape[1]])
        return sent[len(canvas) :]

    def _fill_in_triton(self, canvas: Tensor, packed: Packed) -> list[Tensor]:
        from rcnn_cli.data.canvas_triton import fill  # not every platform has Triton

        sources = [
            [start, picture.itemsize, picture.shape[1], picture.shape[0], *to.size.tolist()]
            for start, picture, to in zip(_starts(packed.pictures), packed.pictures, packed.fits)
        ]
        steps = [np.ones(2) if done else 1 / to.scale for done, to in zip(packed.are_resized, packed.fits)]
        arrays = [np.array(sources, np.int64), np.array(steps, np.float32), *packed.rest]
        whole, sent = self._send([*packed.pictures, *map(torch.from_numpy, arrays)])
        where, apart, *rest = sent[len(canvas) :]
        fill(canvas, whole, where, apart, self.mean, self.std, self.is_bgr, self.rule == "eight_bit")
        return rest

    def _send(self, tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """In one copy. Gives all the bytes on the device, and each tensor as a view of them."""
        starts = _starts(tensors)

        def views(whole: Tensor) -> list[Tensor]:
            return [whole[at : at + each.nbytes].view(each.dtype).view(each.shape) for at, each in zip(starts, tensors)]

        on_gpu = self.device.type == "cuda"
        staged = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=on_gpu)
        for place, tensor in zip(views(staged), tensors):
            place.copy_(tensor)
        whole = self._beside_the_step(staged) if on_gpu else staged.to(self.device)
        return whole, views(whole)

    def _beside_the_step(self, pinned: Tensor) -> Tensor:
        """From pinned memory and on a stream of its own, the copy overlaps the step before."""
        stream, main = _copying_stream(self.device), torch.cuda.current_stream(self.device)
        with torch.cuda.stream(stream):
            sent = pinned.to(self.device, non_blocking=True)
        main.wait_stream(stream)
        sent.record_stream(main)
        return sent

    def shown(self, pixels: Tensor) -> Array:
        """Network input [3, H, W] as an RGB picture again."""
        picture = (pixels.permute(1, 2, 0) * self.std + self.mean).round().clamp(0, 255).byte()
        return (picture.flip(2) if self.is_bgr else picture).cpu().numpy()


def _starts(tensors: Sequence[Tensor]) -> list[int]:
    """Where each begins, and the last ends, when they lie in one buffer at the alignment that kernels like."""
    return [0, *accumulate(-(-tensor.nbytes // 256) * 256 for tensor in tensors)]
