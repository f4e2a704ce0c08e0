"""Starting a run: in this process, in one for each GPU, or in those that `torchrun` started."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from rcnn_cli.messages import InputError, log
from rcnn_cli.runtime.device import Hardware, start_for_training
from rcnn_cli.runtime.distributed import ProcessGroup
from rcnn_cli.runtime.find_device import choose_device
from rcnn_cli.training.child_processes import run_in_children
from rcnn_cli.training.run_folder import Record
from rcnn_cli.training.setup import Job
from rcnn_cli.training.signals import StopRequest
from rcnn_cli.training.trainer import Trainer

_TIMEOUT = timedelta(hours=2)  # the others wait while rank 0 checks a large data set


def train(prepare: Callable[[], Job | Record], hardware: Hardware, processes: int | None) -> Record | None:
    """Return the result, on rank 0. With no number of `processes`, take a GPU for each of the batch's groups."""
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
    if count == 1:
        return _run_rank(job, hardware, ProcessGroup())
    log.info(f"Training in {count} processes.")
    return run_in_children(partial(_train_in_child, job, hardware._replace(owns_process=True), count), count)


def _run_rank(job: Job, hardware: Hardware, process_group: ProcessGroup, is_child: bool = False) -> Record | None:
    with StopRequest(answers=not is_child) as stop:
        # Rank 0 goes first, so that the others find its self-test's verdict and all take the same path.
        start = partial(start_for_training, hardware, job.config.TRAIN.BF16_ON_CPU)
        started = start() if process_group.is_main else None
        process_group.barrier()
        runtime, scoring = started or start()
        return Trainer(job, runtime, scoring, process_group, stop).run()


@contextmanager
def _joined(process_group: ProcessGroup, local_rank: int, hardware: Hardware, init_method: str) -> Iterator[Hardware]:
    """Join the process group, and yield the hardware that is this process's own."""
    if not process_group.is_main:
        log.setLevel(logging.ERROR)
    device = choose_device(f"cuda:{local_rank}" if hardware.device.startswith("cuda") else hardware.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, init_method, _TIMEOUT, process_group.size, process_group.rank)
    yield hardware._replace(device=str(device))
    dist.destroy_process_group()  # not after an error, when it could wait for ever


def _train_under_torchrun(prepare: Callable[[], Job | Record], hardware: Hardware) -> Record | None:
    """Rank 0 prepares the job and broadcasts it, so only the images need to be on every machine."""
    rank, size, local_rank, local_size = (
        int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    process_group = ProcessGroup(rank, size, local_size)
    if hardware.device == "auto":
        hardware = hardware._replace(device="cuda" if torch.cuda.is_available() else "cpu")
    with _joined(process_group, local_rank, hardware, "env://") as own:
        job = process_group.broadcast(prepare() if process_group.is_main else None)
        return _run_rank(job, own, process_group) if isinstance(job, Job) else job if process_group.is_main else None


def _train_in_child(job: Job, hardware: Hardware, count: int, rank: int, scratch: Path) -> Record | None:
    process_group = ProcessGroup(rank, count, count)
    with _joined(process_group, rank, hardware, (scratch / "rendezvous").as_uri()) as own:
        return _run_rank(job, own, process_group, is_child=True)
