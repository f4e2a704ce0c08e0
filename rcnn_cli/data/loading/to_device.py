"""Copying a batch to the device, which then resizes, normalises and pads its images."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array
from rcnn_cli.data.loading.bilinear import interpolate
from rcnn_cli.data.loading.collate import HostBatch
from rcnn_cli.structures import Batch, tensors_of, with_tensors


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # which is from another pool than the stream that graphs run on


class ToDevice:
    """Sends a batch to the device, which enlarges, normalises and pads the images."""

    def __init__(
        self, config: Config, device: torch.device, dtype: torch.dtype = torch.float32, in_triton: bool = False
    ) -> None:
        self.device, self.dtype, self.rule = device, dtype, config.conventions.resize
        self.in_triton = in_triton
        self.is_bgr = config.PIXEL_ORDER == "BGR"
        self.mean = torch.tensor(config.PIXEL_MEANS[0][0], dtype=torch.float32, device=device)
        self.std = torch.tensor(config.PIXEL_STDS, dtype=torch.float32, device=device)

    def __call__(self, host_batch: HostBatch) -> Batch:
        width, height = host_batch.canvas
        canvas = torch.empty(len(host_batch.images), height, width, 3, dtype=self.dtype, device=self.device)
        fields = (self._fill_in_triton if self.in_triton else self._fill)(canvas, host_batch)
        return Batch(canvas.permute(0, 3, 1, 2), **fields)

    def _fill(self, canvas: Tensor, host_batch: HostBatch) -> dict[str, Any]:
        """Draw the images on `canvas` [B, H, W, 3]. Return the batch's other fields, on the device."""
        _, (images, fields) = self._send((host_batch.images, host_batch.fields))
        for place, image, is_resized, transform in zip(
            canvas.zero_(), images, host_batch.are_resized, host_batch.transforms
        ):
            image = image.flip(2) if self.is_bgr else image
            image = image if is_resized else interpolate(image, transform, self.rule)
            torch.div(image - self.mean, self.std, out=place[: len(image), : image.shape[1]])
        return dict(fields)

    def _fill_in_triton(self, canvas: Tensor, host_batch: HostBatch) -> dict[str, Any]:
        """`_fill` in one launch."""
        from rcnn_cli.ops.fast.canvas_triton import fill  # not every platform has Triton

        images, transforms = host_batch.images, host_batch.transforms
        sources = [
            [start, image.itemsize, image.shape[1], image.shape[0], *transform.size.tolist()]
            for start, image, transform in zip(_starts(images), images, transforms)
        ]
        steps = [np.ones(2) if done else 1 / each.scale for done, each in zip(host_batch.are_resized, transforms)]
        whole, (_, where, apart, fields) = self._send(
            (images, np.array(sources, np.int64), np.array(steps, np.float32), host_batch.fields)
        )
        fill(canvas, whole, where, apart, self.mean, self.std, self.is_bgr, self.rule == "eight_bit")
        return dict(fields)

    def _send(self, nested: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
        """Copy `nested` arrays and tensors in one go. Return the device's bytes, and `nested` as views of them."""
        tensors = [torch.as_tensor(each) for each in tensors_of(nested)]
        starts = _starts(tensors)

        def views(whole: Tensor) -> list[Tensor]:
            return [whole[at : at + each.nbytes].view(each.dtype).view(each.shape) for at, each in zip(starts, tensors)]

        on_gpu = self.device.type == "cuda"
        staged = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=on_gpu)
        for place, tensor in zip(views(staged), tensors):
            place.copy_(tensor)
        whole = self._beside_the_step(staged) if on_gpu else staged.to(self.device)
        return whole, with_tensors(nested, views(whole))

    def _beside_the_step(self, pinned: Tensor) -> Tensor:
        """From pinned memory and on a stream of its own, the copy overlaps the step before."""
        stream, main = _copying_stream(self.device), torch.cuda.current_stream(self.device)
        with torch.cuda.stream(stream):
            sent = pinned.to(self.device, non_blocking=True)
        main.wait_stream(stream)
        sent.record_stream(main)
        return sent

    def shown(self, pixels: Tensor) -> Array:
        """Network input [3, H, W] as an RGB image again."""
        image = (pixels.permute(1, 2, 0) * self.std + self.mean).round().clamp(0, 255).byte()
        return (image.flip(2) if self.is_bgr else image).cpu().numpy()


def _starts(tensors: Sequence[Tensor]) -> list[int]:
    """Where each begins, and the last ends, when they lie in one buffer at the alignment that kernels like."""
    return [0, *accumulate(-(-tensor.nbytes // 256) * 256 for tensor in tensors)]
