"""Running a detector on many images, with the host's work done while the device takes the next batch."""

import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import partial

import torch

from rcnn_cli.data.loading.collate import HostBatch
from rcnn_cli.messages import InputError
from rcnn_cli.model.detector import Detector
from rcnn_cli.runtime.async_copy import AsyncCopy
from rcnn_cli.runtime.cuda_graphs import retry_after_release
from rcnn_cli.runtime.device import Runtime
from rcnn_cli.runtime.out_of_memory import advising_on_oom, out_of_memory_or_raise
from rcnn_cli.structures import Batch, Detections, ImageDetections, map_tensors

THRESHOLD = "score_threshold"  # the name of that buffer, in whichever head has one
# Each new shape costs a search for cuDNN's plans and a capture, which batching wins back over about so many images.
_WORTH_A_GRAPH = 64
TOO_LARGE = "One image does not fit in memory. Lower TEST.SCALE and TEST.MAX_SIZE, or TEST.RPN_POST_NMS_TOP_N."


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
            self.detect = runtime.replayed(partial(_forward, self.model), self.model)
        self.images_seen: Counter[torch.Size] = Counter()  # by the shape of their batch
        self.most_pixels = sys.maxsize  # that memory holds at once, as far as is known

    def __call__(self, batches: Iterable[HostBatch]) -> Iterator[list[ImageDetections]]:
        """Each batch's detections. They are read only once the next batch is queued, so that a GPU never idles."""
        queued: deque[AsyncCopy[Detections]] = deque()
        for host_batch in batches:
            with self.runtime.active(), torch.no_grad(), advising_on_oom(TOO_LARGE):
                batch = retry_after_release(partial(self.to_device, host_batch), self.runtime.device)
                queued.append(AsyncCopy(self._detect(batch)))
                del batch
            if len(queued) > 1:
                yield queued.popleft().read().by_image()
        if queued:
            yield queued.popleft().read().by_image()

    def _detect(self, batch: Batch) -> Detections:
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

    def _in_parts(self, batch: Batch, step: int) -> Detections:
        parts = [self.detect(batch.rows(start, start + step)) for start in range(0, len(batch.pixels), step)]
        return parts[0] if len(parts) == 1 else map_tensors(lambda *each: torch.cat(each), *parts)


def _forward(model: Detector, batch: Batch) -> Detections:
    """A further head may answer in bfloat16, for which NumPy has no type."""
    found: Detections = model(batch)
    for name, rows in found.extras.items():
        if rows.shape[:2] != found.scores.shape:
            raise InputError(
                f"The output {name} must be [B, D, ...], a row for each detection, not {list(rows.shape)}."
            )
    return found._replace(extras=map_tensors(lambda x: x.float() if x.is_floating_point() else x, found.extras))
