"""The processes that load images."""

import os
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.loading.examples import training_example
from rcnn_cli.data.loading.loader import load_batches, worker_count
from rcnn_cli.data.loading.sampler import TrainingSampler
from rcnn_cli.data.read import read_training_files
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


@pytest.mark.parametrize("platform", [sys.platform, "win32"])
def test_processes_and_threads_load_what_the_main_thread_does(platform, shapes, monkeypatch):
    config = demo_config({"TRAIN.DATASETS": (str(shapes),)})
    dataset = read_training_files(config, Findings())
    specs = list(map(TrainingSampler(dataset.images.sizes, config), range(7)))
    monkeypatch.setattr("rcnn_cli.data.loading.loader.sys", Mock(platform=platform))
    for ours, expected in zip(
        *(load_batches(dataset, specs, training_example, config, count) for count in (2, 0)), strict=True
    ):
        np.testing.assert_equal(ours.fields, expected.fields)
        assert all(map(torch.equal, ours.images, expected.images))
