"""Borrowing PyTorch's global random generator, from which layers draw their first weights."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_GENERATOR = threading.RLock()


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Within, PyTorch's global generator starts from `seed`, on the CPU and on a GPU `device`. Then it is put back."""
    gpus = [device.index] if device is not None and device.type == "cuda" else []
    with _GENERATOR, torch.random.fork_rng(devices=gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
            generator.manual_seed(seed)
        yield
