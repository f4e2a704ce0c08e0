"""Making batches in other processes, or threads, while the model runs."""

import gc
import itertools
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils import data

from rcnn_cli.config.schema import Config
from rcnn_cli.cores import usable_cores
from rcnn_cli.data.dataset import Dataset
from rcnn_cli.data.loading.collate import HostBatch, collate
from rcnn_cli.data.loading.examples import Load
from rcnn_cli.data.loading.prefetch import prefetched
from rcnn_cli.data.loading.sampler import BatchSpec
from rcnn_cli.messages import RunError, first_few

_AHEAD = 2  # batches a worker
_SHARED_MEMORY = Path("/dev/shm")


class _BatchMaker(data.Dataset[HostBatch | RunError]):
    def __init__(self, dataset: Dataset, load: Load, config: Config) -> None:
        self.dataset, self.load, self.config = dataset, load, config

    def make(self, spec: BatchSpec) -> HostBatch:
        return collate([self.load(self.dataset, sample, self.config) for sample in spec.samples], spec.canvas)

    def __getitem__(self, spec: BatchSpec) -> HostBatch | RunError:
        try:
            return self.make(spec)
        except RunError as error:
            return error  # if raised, it would arrive wrapped in the worker's traceback


def load_batches(
    dataset: Dataset, specs: Iterable[BatchSpec], load: Load, config: Config, workers: int
) -> Generator[HostBatch, None, None]:
    """The batch of each spec, in order. Closing the generator ends the workers."""
    maker = _BatchMaker(dataset, load, config)
    if workers and sys.platform == "linux":
        return _in_processes(maker, specs, workers)
    # Elsewhere a process cannot be forked. It would import the user's script again, and be sent the whole data set.
    made = prefetched(maker.make, specs, workers) if workers else map(maker.make, specs)
    return (host_batch for host_batch in made)


def _in_processes(maker: _BatchMaker, specs: Iterable[BatchSpec], workers: int) -> Generator[HostBatch, None, None]:
    asked, awaited = itertools.tee(specs)
    loader = data.DataLoader(
        maker,
        batch_size=None,
        sampler=asked,
        num_workers=workers,
        collate_fn=_WorkerResult,
        worker_init_fn=_start_worker,
        prefetch_factor=_AHEAD,
        multiprocessing_context="fork",  # they share the data set
        generator=torch.Generator(),
    )
    with _forking():
        results = iter(loader)
    try:
        for spec in awaited:
            try:
                result = next(results)
            except (RuntimeError, OSError, EOFError) as error:
                names = first_few([maker.dataset.images.names[sample.image] for sample in spec.samples])
                raise RunError(
                    f"A process that loads images died before it delivered {names}: {error}. It may have run out of "
                    "memory; DATA_LOADER.NUM_THREADS 0 loads them in the main process."
                ) from None
            yield result.unpacked()
    finally:
        del results


@contextmanager
def _forking() -> Iterator[None]:
    """Around the start of the workers. It leaves the process's garbage collector and signal handlers as they were."""
    was_collecting, handler = gc.isenabled(), signal.getsignal(signal.SIGCHLD)
    gc.disable()  # until each worker has frozen what it inherits
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
        # PyTorch's handler reports a dead worker wherever the main thread is, which could be halfway through an update.
        if signal.getsignal(signal.SIGCHLD) != handler:
            signal.signal(signal.SIGCHLD, handler or signal.SIG_DFL)


class _WorkerResult:
    """A worker's result on its way. Tensors travel through shared memory, and arrays through a pipe, which is slower.

    Docker gives a container 64 MB of shared memory, and a process that overruns it is killed.
    """

    def __init__(self, content: Any) -> None:
        self.content: HostBatch | RunError = content
        self.arrays = []
        if isinstance(content, HostBatch) and (worker := data.get_worker_info()) and _SHARED_MEMORY.exists():
            in_flight = sum(image.nbytes for image in content.images) * worker.num_workers * _AHEAD
            if shutil.disk_usage(_SHARED_MEMORY).free < max(8 * in_flight, 256 << 20):
                self.arrays = [image.numpy() for image in content.images]
                self.content = content._replace(images=[])

    def unpacked(self) -> HostBatch:
        if isinstance(self.content, RunError):
            raise self.content
        return self.content._replace(images=self.content.images or list(map(torch.from_numpy, self.arrays)))


def _start_worker(_: int) -> None:
    """Leave signals from the terminal to the parent, which has a state to save, and end when it does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.setpgrp()
    gc.freeze()  # or it might collect its parent's garbage, and free a GPU's memory that it cannot reach
    gc.enable()

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def worker_count(config: Config, device: torch.device, processes: int = 1) -> int:
    """A GPU takes as many images as the cores can decode. A model on the CPU needs those cores itself."""
    most = config.DATA_LOADER.NUM_THREADS
    if most < 0:
        most = 4 if device.type == "cpu" else 16
    return max(0, min(most, usable_cores() // processes - 1))
