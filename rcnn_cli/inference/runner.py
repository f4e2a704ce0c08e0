"""Running a detector on many images, with the host's work done while the device takes the next batch."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from hotcoco import mask as rle_ops
from torch import Tensor

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array
from rcnn_cli.data.loading.collate import HostBatch
from rcnn_cli.model.detector import Detector
from rcnn_cli.ops.masks import paste_mask
from rcnn_cli.runtime.async_copy import AsyncCopy
from rcnn_cli.runtime.cuda_graphs import retry_after_release
from rcnn_cli.runtime.device import Runtime
from rcnn_cli.runtime.out_of_memory import advising_on_oom, out_of_memory_or_raise
from rcnn_cli.runtime.process_state import default_modes
from rcnn_cli.structures import Batch, Detections

THRESHOLD = "score_threshold"  # the name of that buffer, in whichever head has one
# Each new shape costs a search for cuDNN's plans and a capture, which batching wins back over about so many images.
_WORTH_A_GRAPH = 64
_TOO_LARGE = "One image does not fit in memory. Lower TEST.SCALE and TEST.MAX_SIZE, or TEST.RPN_POST_NMS_TOP_N."


class ImageDetections(NamedTuple):
    """One image's detections, best first, in its own pixels."""

    boxes: Array
    scores: Array
    labels: Array
    soft_masks: Array
    top_score: float

    def above(self, threshold: float) -> "ImageDetections":
        count = int((self.scores >= threshold).sum())
        return ImageDetections(
            self.boxes[:count], self.scores[:count], self.labels[:count], self.soft_masks[:count], self.top_score
        )

    def masks(self, width: int, height: int, config: Config) -> Iterator[Array]:
        """Each as booleans [height, width], stored column by column as run lengths are."""
        for mask, box in zip(torch.from_numpy(self.soft_masks), torch.from_numpy(self.boxes)):
            with default_modes():
                left, top, patch = paste_mask(mask, box, width, height, config.conventions)
            whole = np.zeros((height, width), bool, order="F")
            rows, columns = patch.shape
            whole[top : top + rows, left : left + columns] = patch.numpy() > config.MRCNN.THRESH_BINARIZE
            yield whole

    def rles(self, width: int, height: int, config: Config) -> list[str]:
        encoded: list[Any] = [rle_ops.encode(mask.view(np.uint8)) for mask in self.masks(width, height, config)]
        return [rle["counts"].decode() for rle in encoded]


class InferenceRunner:
    def __init__(self, model: Detector, runtime: Runtime, lowest_score: float = 1.0) -> None:
        """The model's own threshold is brought down to `lowest_score`."""
        self.config, self.runtime = model.config, runtime
        with runtime.active(), advising_on_oom("The model does not fit in memory."):
            self.model = retry_after_release(
                lambda: model.fused_for_inference(runtime.dtype).to(runtime.device), runtime.device
            )
            self.model.with_kernels(runtime.kernels)
            for name, buffer in self.model.named_buffers():
                if name.endswith(THRESHOLD):
                    buffer.clamp_(max=lowest_score)
            self.to_device = runtime.to_device(self.config)
            self.detect = runtime.replayed(self.model.detect)
        self.images_seen: Counter[torch.Size] = Counter()  # by the shape of their batch
        self.most_pixels = sys.maxsize  # that memory holds at once, as far as is known

    def __call__(self, batches: Iterable[HostBatch]) -> Iterator[list[ImageDetections]]:
        waiting = None
        for host_batch in batches:
            with self.runtime.active(), torch.no_grad(), advising_on_oom(_TOO_LARGE):
                queued = AsyncCopy(
                    *self._detect(retry_after_release(partial(self.to_device, host_batch), self.runtime.device))
                )
            if waiting is not None:
                yield by_image(Detections(*waiting.read()))
            waiting = queued
        if waiting is not None:
            yield by_image(Detections(*waiting.read()))

    def _detect(self, batch: Batch) -> tuple[Tensor, ...]:
        """Images go one at a time until batches of this shape prove common, and fewer at a time if memory is short."""
        shape, count, area = batch.pixels.shape, len(batch.pixels), batch.pixels[0, 0].numel()
        is_rare = "graphs" in self.runtime.fast_paths and self.images_seen[shape] < _WORTH_A_GRAPH
        self.images_seen[shape] += count
        while True:
            step = 1 if is_rare else max(1, min(count, self.most_pixels // area))
            try:
                return retry_after_release(partial(self._in_parts, batch, step), self.runtime.device)
            except (RuntimeError, MemoryError) as error:
                out_of_memory_or_raise(error)
                if step == 1:
                    raise
            self.most_pixels = -(-step // 2) * area

    def _in_parts(self, batch: Batch, step: int) -> tuple[Tensor, ...]:
        parts = [self.detect(batch.rows(start, start + step)) for start in range(0, len(batch.pixels), step)]
        return parts[0] if len(parts) == 1 else tuple(torch.cat(field) for field in zip(*parts))


def by_image(detections: Detections) -> list[ImageDetections]:
    boxes, scores, labels, valid, top_scores, masks = (tensor.numpy() for tensor in detections)
    valid = valid & np.isfinite(boxes).all(2)
    return [
        ImageDetections(boxes[i][real], scores[i][real], labels[i][real], masks[i][real], float(top_scores[i]))
        for i, real in enumerate(valid)
    ]
