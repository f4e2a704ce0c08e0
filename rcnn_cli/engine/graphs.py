"""Replaying a function of a batch as one CUDA graph, which spares the host a launch for each of its kernels."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rcnn_cli.data.batches import Batch

Function = Callable[[Batch], tuple[Tensor, ...]]
MAX_GRAPHS = 128
# PyTorch hands out the same 32 streams in turn, and destroying a graph frees its stream's cuBLAS workspace. So two
# living sets of graphs must never share a stream, and one is taken again only once its owner is gone.
_SPARE_STREAMS: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Batch
    outputs: tuple[Tensor, ...]


class Graphs:
    """Calls `function` the first time that it sees a set of shapes, and from the second time on replays it.

    The first call does whatever cannot be captured, such as compiling, and a shape that never recurs costs nothing.
    Capturing runs no kernel, so a function that adds to a gradient adds once for each call.
    """

    def __init__(self, function: Function) -> None:
        spare = _SPARE_STREAMS[torch.cuda.current_device()]
        self.stream = spare.pop() if spare else torch.cuda.Stream()
        weakref.finalize(self, spare.append, self.stream)
        self.function, self.pool = function, torch.cuda.graph_pool_handle()
        self.captured: dict[tuple[torch.Size, ...], _Captured | None] = {}
        self.storage: dict[str, Tensor] = {}

    def __call__(self, batch: Batch) -> tuple[Tensor, ...]:
        shapes = tuple(tensor.shape for tensor in batch)
        if shapes not in self.captured:
            outputs = self._on_own_stream(batch)
            if len(self.captured) < MAX_GRAPHS:
                self.captured[shapes] = None
            return outputs
        captured = self.captured[shapes] = self.captured[shapes] or self._capture(batch)
        for place, tensor in zip(captured.inputs, batch):
            place.copy_(tensor)
        captured.graph.replay()
        return tuple(output.clone() for output in captured.outputs)  # all graphs work in the same memory

    def _on_own_stream(self, batch: Batch) -> tuple[Tensor, ...]:
        """Libraries set themselves up for each stream, and may not do that during a capture."""
        main = torch.cuda.current_stream()
        self.stream.wait_stream(main)
        try:
            with torch.cuda.stream(self.stream):
                return self.function(batch)
        finally:
            main.wait_stream(self.stream)

    def _capture(self, batch: Batch) -> _Captured:
        inputs, graph = Batch(*map(self._place_for, batch._fields, batch)), torch.cuda.CUDAGraph()
        # By default, another thread's use of the GPU would break the capture.
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            outputs = self.function(inputs)
        return _Captured(graph, inputs, outputs)

    def _place_for(self, name: str, tensor: Tensor) -> Tensor:
        """Graphs run one at a time, so their inputs can share memory."""
        if name not in self.storage or len(self.storage[name]) < tensor.numel():
            self.storage[name] = tensor.new_zeros(tensor.numel())
        return self.storage[name].as_strided(tensor.shape, tensor.stride())


class Later:
    """Tensors on their way to the host. Reading them after the next step is queued keeps the GPU busy meanwhile."""

    def __init__(self, *tensors: Tensor) -> None:
        self.arrival = torch.cuda.Event() if tensors[0].is_cuda else None
        self.tensors = [tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True) for tensor in tensors]
        if self.arrival is not None:
            self.arrival.record()

    def read(self) -> list[Tensor]:
        if self.arrival is not None:
            self.arrival.synchronize()
        return self.tensors
