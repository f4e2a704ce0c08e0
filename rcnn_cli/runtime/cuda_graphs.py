"""Replaying a function of a batch as one CUDA graph, which saves the host from launching each of its kernels.

A graph holds on to the memory that its kernels use. Graphs run one at a time, so all those on a GPU share one memory
pool: across input shapes, across training and evaluation, and with their eager warm-up runs. Together they then need
little more memory than the largest step does.
"""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rcnn_cli.messages import first_line, log
from rcnn_cli.runtime.out_of_memory import out_of_memory_or_raise
from rcnn_cli.structures import Batch, map_tensors, tensors_of, with_tensors

Signature = tuple[object, ...]  # the shapes and types of a batch's tensors, which a graph is captured for
MAX_GRAPHS = 128  # of one function; further shapes run eagerly


class _Captured[T](NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: T

    def replay(self, inputs: list[Tensor]) -> T:
        for dtype in {tensor.dtype for tensor in inputs if tensor.numel()}:  # one launch copies all of a type
            places, values = ([each for each in side if each.dtype == dtype] for side in (self.inputs, inputs))
            torch._foreach_copy_(places, values)
        self.graph.replay()
        return self.outputs


class Graphs[T]:
    """Runs `function` eagerly and captures it the first time it sees a set of shapes, and replays it from then on.

    The eager run does whatever cannot be captured, such as compiling. Capturing runs no kernel, so a function that
    accumulates gradients does so once per call. The function must not keep a tensor that it creates, since other graphs
    will overwrite it. Calls must not overlap, which `Runtime.active` ensures.
    """

    def __init__(
        self, function: Callable[[Batch], T], device: torch.device, is_bypassed: Callable[[], bool] = lambda: False
    ) -> None:
        self.function, self.is_bypassed = function, is_bypassed
        self.captured: dict[Signature, _Captured[T]] = {}
        self.failed: set[Signature] = set()
        self.short_of_memory: set[Signature] = set()
        self.storage: dict[tuple[int, torch.dtype], Tensor] = {}
        self.pool = _POOLS.get(device) or _POOLS.setdefault(device, _Pool(device))
        self.pool.users.add(self)

    def __call__(self, batch: Batch) -> T:
        if self.is_bypassed():
            return self.function(batch)
        inputs = tensors_of(batch)
        shapes = (*batch.extras, *((tensor.shape, tensor.dtype) for tensor in inputs))
        with self.pool.in_order():
            if shapes in self.captured:
                return _copies(self.captured[shapes].replay(inputs))
            outputs = _copies(self.pool.run(self.function, batch))
            if shapes not in self.failed and len(self.captured) < MAX_GRAPHS:
                self._capture(batch, shapes)
            return outputs

    def _capture(self, batch: Batch, shapes: Signature) -> None:
        try:
            inputs = [self._place_for(index, tensor) for index, tensor in enumerate(tensors_of(batch))]
            graph, outputs = self.pool.capture(lambda: self.function(with_tensors(batch, inputs)))
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) and shapes not in self.short_of_memory:
                self.short_of_memory.add(shapes)  # it may fit once the pool is empty
            else:
                if not self.failed:
                    log.warning(f"A step could not be captured as a graph, so it runs without: {first_line(error)}")
                self.failed.add(shapes)
            self.pool.clear()  # PyTorch takes no more captures into a pool where one has failed
        else:
            self.captured[shapes] = _Captured(graph, inputs, outputs)

    def _place_for(self, index: int, tensor: Tensor) -> Tensor:
        """Return a static buffer shaped like `tensor`, for input `index`.

        Graphs run one at a time, so they share these.
        """
        key = index, tensor.dtype
        if key not in self.storage or len(self.storage[key]) < tensor.numel():
            self.storage[key] = tensor.new_zeros(tensor.numel())
        return self.storage[key].as_strided(tensor.shape, tensor.stride())


def _copies[T](outputs: T) -> T:
    """Clone `outputs` to memory outside the pool, where the next graph cannot overwrite them."""
    return map_tensors(Tensor.clone, outputs)


class _Pool:
    """The memory pool that all graphs on one GPU share, and the stream that they are captured on."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # PyTorch reuses a few streams for each priority. Other code rarely asks for this priority, so sharing is rare.
        self.stream = torch.cuda.Stream(device, priority=-2)
        self.users: weakref.WeakSet[Graphs[Any]] = weakref.WeakSet()
        self.handle = torch.cuda.graph_pool_handle()
        self.keeper: torch.cuda.CUDAGraph | None = None  # a dummy graph: PyTorch frees a pool that has none
        self.most_pixels = 0

    def clear(self) -> None:
        """Give all the memory back. Each graph is captured again when it is next needed."""
        for user in self.users:
            user.captured.clear()
            user.storage.clear()
        self.handle, self.keeper, self.most_pixels = torch.cuda.graph_pool_handle(), None, 0
        torch.cuda.empty_cache()

    @contextmanager
    def in_order(self) -> Iterator[None]:
        """Order the caller's stream with the pool's, so that threads on different streams never use it at once."""
        caller_stream = torch.cuda.current_stream(self.device)
        caller_stream.wait_stream(self.stream)
        try:
            yield
        finally:
            self.stream.wait_stream(caller_stream)

    def run[T](self, function: Callable[[Batch], T], batch: Batch) -> T:
        """Run `function` eagerly, but in the pool's memory and on its stream.

        Libraries then initialise themselves for that stream before the capture.
        """
        # Small tensors can reuse the blocks of large ones, but not the reverse, so a larger batch starts a new pool.
        if batch.pixels.numel() > self.most_pixels > 0:
            self.clear()
        self.most_pixels = max(self.most_pixels, batch.pixels.numel())
        self.keeper = self.keeper or self._capture_nothing()
        caller_stream = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(caller_stream)
        with torch.cuda.stream(self.stream):
            # This is `torch.cuda.use_mem_pool`, for a pool that is known only by its handle.
            torch._C._cuda_beginAllocateCurrentStreamToPool(self.device.index, self.handle)
            try:
                return function(batch)
            finally:
                torch._C._cuda_endAllocateToPool(self.device.index, self.handle)
                torch._C._cuda_releasePool(self.device.index, self.handle)
                caller_stream.wait_stream(self.stream)

    def capture[T](self, work: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        """Capture `work` as a graph. On failure, the stream, the allocator and the RNG are left as they were."""
        graph = torch.cuda.CUDAGraph()
        with _no_collection(), torch.cuda.stream(self.stream):
            # By default, another thread's use of the GPU would break the capture.
            graph.capture_begin(self.handle, capture_error_mode="thread_local")
            try:
                result = work()
                graph.capture_end()
            except BaseException:
                self._abandon(graph)
                raise
        return graph, result

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        """Clean up after a failed capture. When CUDA rejects one, PyTorch skips the rest of its own clean-up."""
        if torch.cuda.is_current_stream_capturing():
            with suppress(RuntimeError):
                graph.capture_end()
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self.device.index, self.handle)
            torch._C._cuda_releasePool(self.device.index, self.handle)
        self.handle = torch.cuda.graph_pool_handle()
        self._capture_nothing()  # the CUDA RNG cannot be used again until a capture has succeeded

    def _capture_nothing(self) -> torch.cuda.CUDAGraph:
        return self.capture(lambda: torch.zeros(1, device=self.device))[0]  # PyTorch warns of a graph with no kernel


_POOLS: weakref.WeakValueDictionary[torch.device, _Pool] = weakref.WeakValueDictionary()


def release_memory(device: torch.device) -> None:
    """Free the memory held by the graphs on `device`, which nothing else can use while they exist."""
    if pool := _POOLS.get(device):
        pool.clear()


def retry_after_release[T](work: Callable[[], T], device: torch.device) -> T:
    """Run `work`. If it runs out of memory, free the memory of the graphs on `device`, and try once more."""
    if device in _POOLS:
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            out_of_memory_or_raise(error)
        release_memory(device)
    return work()


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pause the garbage collector, which might destroy an unused graph. That is not allowed during a capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
