"""Starting a run: in this process, in one for each GPU, or in those that `torchrun` started."""

import logging
import multiprocessing
import os
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from rcnn_cli.data.loading.loader import end_with_parent
from rcnn_cli.messages import InputError, RunError, log, log_to_terminal
from rcnn_cli.runtime.device import Hardware, start_for_training
from rcnn_cli.runtime.distributed import LostContact, ProcessGroup
from rcnn_cli.runtime.find_device import choose_device
from rcnn_cli.training.run_folder import Record
from rcnn_cli.training.setup import Job
from rcnn_cli.training.signals import StopRequest
from rcnn_cli.training.trainer import Trainer

_PATIENCE = timedelta(hours=2)  # the others wait while the leader checks a large data set


def train(prepare: Callable[[], Job | Record], hardware: Hardware, processes: int | None) -> Record | None:
    """Gives the leader the result. With no number of `processes`, it takes every GPU that the batch has a group for."""
    if dist.is_available() and dist.is_torchelastic_launched():
        return _train_under_torchrun(prepare, hardware)
    device = choose_device(hardware.device)
    gpus = torch.cuda.device_count() if device.type == "cuda" and ":" not in hardware.device else 1
    if device.type != "cpu" and (processes or 1) > gpus:
        raise InputError(f"--processes {processes} needs as many GPUs, and --device {hardware.device} has {gpus}.")
    if not isinstance(job := prepare(), Job):
        return job
    count = min(processes or gpus, job.config.NUM_GPUS)
    hardware = hardware._replace(device=str(device))
    return _take_part(job, hardware, ProcessGroup()) if count == 1 else _train_in_children(job, hardware, count)


def _take_part(job: Job, hardware: Hardware, process_group: ProcessGroup) -> Record | None:
    with StopRequest() as stop:
        # The leader goes first, so that the others find its self-test's verdict and all take the same path.
        start = partial(start_for_training, hardware, job.config.TRAIN.BF16_ON_CPU)
        started = start() if process_group.is_main else None
        process_group.gather(None)
        runtime, scoring = started or start()
        return Trainer(job, runtime, scoring, process_group, stop).run()


@contextmanager
def _joined(process_group: ProcessGroup, local_rank: int, hardware: Hardware, meeting_place: str) -> Iterator[Hardware]:
    """Gives this process's own hardware."""
    if not process_group.is_main:
        log.setLevel(logging.ERROR)
    device = choose_device(f"cuda:{local_rank}" if hardware.device.startswith("cuda") else hardware.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, meeting_place, _PATIENCE, process_group.size, process_group.rank)
    yield hardware._replace(device=str(device))
    dist.destroy_process_group()  # not after an error, when it could wait for ever


def _train_under_torchrun(prepare: Callable[[], Job | Record], hardware: Hardware) -> Record | None:
    """The leader prepares the job and sends it round, so only the images need to be on every machine."""
    rank, size, local_rank, local_size = (
        int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    process_group = ProcessGroup(rank, size, local_size)
    if hardware.device == "auto":
        hardware = hardware._replace(device="cuda" if torch.cuda.is_available() else "cpu")
    with _joined(process_group, local_rank, hardware, "env://") as own:
        job = process_group.broadcast(prepare() if process_group.is_main else None)
        return _take_part(job, own, process_group) if isinstance(job, Job) else job if process_group.is_main else None


def _train_in_children(job: Job, hardware: Hardware, count: int) -> Record | None:
    log.info(f"Training in {count} processes.")
    context = multiprocessing.get_context("spawn")
    threads = max(1, torch.get_num_threads() // count)
    with tempfile.TemporaryDirectory() as scratch, StopRequest() as stop:
        # Through a file, since pickled tensors would go through shared memory, which may be small.
        torch.save(job, Path(scratch, "job"), pickle_protocol=5)
        pipes = [context.Pipe(duplex=False) for _ in range(count)]
        children = [
            context.Process(
                target=_child, args=(Path(scratch), hardware, ProcessGroup(rank, count, count), threads, sender)
            )
            for rank, (_, sender) in enumerate(pipes)
        ]
        try:
            for child, (_, sender) in zip(children, pipes):
                child.start()
                sender.close()
            return _await(children, [receiver for receiver, _ in pipes], stop)
        finally:
            for child in filter(lambda child: child.pid, children):
                child.kill()
                child.join()


def _await(children: list[Any], receivers: list[Any], stop: StopRequest) -> Record | None:
    """The leader's result, or the error of the first to fail."""
    endings: dict[int, Record | BaseException | None] = {}
    has_passed_on = False
    while len(endings) < len(children):
        if stop() and not has_passed_on:
            has_passed_on = True
            for child in children:
                child.terminate()
        wait([receiver for rank, receiver in enumerate(receivers) if rank not in endings], timeout=0.2)
        for rank, (child, receiver) in enumerate(zip(children, receivers)):
            if rank not in endings and (not child.is_alive() or receiver.poll()):
                endings[rank] = _ending(child, receiver, rank, stop)
        errors = [
            ending
            for ending in endings.values()
            if isinstance(ending, Exception) and not isinstance(ending, LostContact)
        ]
        if errors:
            children[0].join(10)  # it may be writing the state to resume from
            raise errors[0]
    if isinstance(endings[0], BaseException):
        raise endings[0]
    return endings[0]


def _ending(child: Any, receiver: Connection, rank: int, stop: StopRequest) -> Record | BaseException | None:
    try:
        if receiver.poll():
            ending: Record | BaseException | None = receiver.recv()
            return ending
    except EOFError:
        child.join()
    if stop():  # it was still starting
        raise KeyboardInterrupt
    return RunError(
        f"Training process {rank} died, with status {child.exitcode}. If that is -9, memory may have run out."
    )


def _child(scratch: Path, hardware: Hardware, process_group: ProcessGroup, threads: int, parent: Connection) -> None:
    end_with_parent()
    log_to_terminal()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a child that is killed would leak
    torch.set_num_threads(threads)
    try:
        job = torch.load(scratch / "job", weights_only=False)  # the parent has just written it, in a private folder
        with _joined(process_group, process_group.rank, hardware, (scratch / "meeting").as_uri()) as own:
            result = _take_part(job, own, process_group)
        parent.send(result)
    except (InputError, RunError, OSError, KeyboardInterrupt) as error:
        parent.send(error)
    except Exception:
        parent.send(RunError(f"Training process {process_group.rank} failed.\n{traceback.format_exc()}"))
