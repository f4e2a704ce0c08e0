"""Replaying a function of a batch as one CUDA graph, which spares the host a launch for each of its kernels.

A graph keeps the memory that its kernels work in. Graphs run one at a time, so all those of a card share one pool:
every shape's, training's and evaluation's, and their first, eager runs too. Together they then need little more memory
than the largest step does.
"""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from rcnn_cli.messages import first_line, log
from rcnn_cli.runtime.out_of_memory import out_of_memory_or_raise
from rcnn_cli.structures import Batch, map_tensors, tensors_of, with_tensors

T = TypeVar("T")
Signature = tuple[object, ...]  # the shapes and types of a batch's tensors, which a graph is captured for
MAX_GRAPHS = 128  # of one function; further shapes run eagerly


class _Captured(NamedTuple, Generic[T]):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: T

    def replay(self, inputs: list[Tensor]) -> T:
        for dtype in {tensor.dtype for tensor in inputs if tensor.numel()}:  # one launch copies all of a type
            places, values = ([each for each in side if each.dtype == dtype] for side in (self.inputs, inputs))
            torch._foreach_copy_(places, values)
        self.graph.replay()
        return self.outputs


class Graphs(Generic[T]):
    """Calls and captures `function` the first time that it sees a set of shapes, and replays it from then on.

    That first call does whatever cannot be captured, such as compiling. Capturing runs no kernel, so a function that
    adds to a gradient adds once for each call. The function must not keep a tensor that it makes, since other graphs
    will write over it. Callers must take turns, which `Runtime.active` sees to.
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
        """Graphs run one at a time, so their inputs can share memory."""
        key = index, tensor.dtype
        if key not in self.storage or len(self.storage[key]) < tensor.numel():
            self.storage[key] = tensor.new_zeros(tensor.numel())
        return self.storage[key].as_strided(tensor.shape, tensor.stride())


def _copies(outputs: T) -> T:
    """Outside the pool, where the next graph cannot write over them."""
    return map_tensors(Tensor.clone, outputs)


class _Pool:
    """The memory that a card's graphs work in, and the stream that they are captured on."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # PyTorch hands out the same few streams of each priority in turn. Other code hardly ever asks for this one.
        self.stream = torch.cuda.Stream(device, priority=-2)
        self.users: weakref.WeakSet[Graphs[Any]] = weakref.WeakSet()
        self.handle = torch.cuda.graph_pool_handle()
        self.keeper: torch.cuda.CUDAGraph | None = None  # PyTorch retires a pool that has no graph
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
        """Each thread may have a stream of its own. This keeps their uses of the pool from overlapping on the card."""
        callers = torch.cuda.current_stream(self.device)
        callers.wait_stream(self.stream)
        try:
            yield
        finally:
            self.stream.wait_stream(callers)

    def run(self, function: Callable[[Batch], T], batch: Batch) -> T:
        """Eagerly, but in the pool's memory and on its stream, for which libraries then set themselves up."""
        # Small tensors fit into the blocks that large ones have left, but not the reverse. So the largest go first.
        if batch.pixels.numel() > self.most_pixels > 0:
            self.clear()
        self.most_pixels = max(self.most_pixels, batch.pixels.numel())
        self.keeper = self.keeper or self._capture_nothing()
        callers = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(callers)
        with torch.cuda.stream(self.stream):
            # This is `torch.cuda.use_mem_pool`, for a pool that is known only by its handle.
            torch._C._cuda_beginAllocateCurrentStreamToPool(self.device.index, self.handle)
            try:
                return function(batch)
            finally:
                torch._C._cuda_endAllocateToPool(self.device.index, self.handle)
                torch._C._cuda_releasePool(self.device.index, self.handle)
                callers.wait_stream(self.stream)

    def capture(self, work: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        """If it fails, the current stream, the allocator and the random generator are left as they were."""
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
        """When CUDA rejects a capture, PyTorch skips the rest of its tidying up."""
        if torch.cuda.is_current_stream_capturing():
            with suppress(RuntimeError):
                graph.capture_end()
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self.device.index, self.handle)
            torch._C._cuda_releasePool(self.device.index, self.handle)
        self.handle = torch.cuda.graph_pool_handle()
        self._capture_nothing()  # the generator refuses to draw until a capture has ended well

    def _capture_nothing(self) -> torch.cuda.CUDAGraph:
        return self.capture(lambda: torch.zeros(1, device=self.device))[0]  # PyTorch warns of a graph with no kernel


_POOLS: weakref.WeakValueDictionary[torch.device, _Pool] = weakref.WeakValueDictionary()


def release_memory(device: torch.device) -> None:
    """Give back what the card's graphs hold, which nothing else can use."""
    if pool := _POOLS.get(device):
        pool.clear()


def retry_after_release(work: Callable[[], T], device: torch.device) -> T:
    """Do `work`. If memory runs out, the card's graphs give theirs back, and it is tried once more."""
    if device in _POOLS:
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            out_of_memory_or_raise(error)
        release_memory(device)
    return work()


@contextmanager
def _no_collection() -> Iterator[None]:
    """Destroying a dead graph is not allowed during a capture, and the garbage collector might."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
