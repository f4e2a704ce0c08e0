"""The processes that load images."""

import os

import pytest
import torch

from rcnn_cli.data.loading.loader import worker_count
from tests.support import demo_config


@pytest.mark.parametrize(
    ("cores", "device", "processes", "asked", "workers"),
    [
        (2, "cuda", 1, -1, 1),
        (12, "cuda", 1, -1, 11),
        (32, "cuda", 4, -1, 7),
        (96, "cuda", 1, -1, 16),
        (32, "cpu", 1, -1, 4),
        (32, "cuda", 1, 2, 2),
        (1, "cuda", 2, -1, 0),
    ],
)
def test_loader_workers_follow_the_cores(cores, device, processes, asked, workers, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    assert worker_count(demo_config({"DATA_LOADER.NUM_THREADS": asked}), torch.device(device), processes) == workers
