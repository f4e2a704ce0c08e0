"""Choosing a device, and what can be checked of a GPU's needs without any CUDA."""

import os
import sys
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.utils._python_dispatch import TorchDispatchMode

from rcnn_cli import load
from rcnn_cli.data.loading.loader import worker_count
from rcnn_cli.data.loading.transforms import interpolate, resize_transform
from rcnn_cli.messages import InputError
from rcnn_cli.runtime import find_device, process_state
from rcnn_cli.runtime.out_of_memory import out_of_memory_or_raise
from tests.scenes import scene
from tests.support import CPU, demo_config
from tests.untrained import untrained

without_gpu = pytest.mark.skipif(torch.accelerator.is_available(), reason="the GPU here works")


@without_gpu
@pytest.mark.skipif(sys.platform == "win32", reason="this writes a shell script")
@pytest.mark.parametrize(
    ("card", "advice"),
    [
        ("NVIDIA GeForce RTX 4060, 8.9, 581.15", "To use it: pip install .*torch torchvision .*/cu132"),
        ("NVIDIA GeForce RTX 3060, 8.6, 560.94", "To use it: pip install .*/cu126"),
        ("NVIDIA GeForce GTX 1080, 6.1, 581.15", "To use it: pip install .*/cu126"),
        ("NVIDIA GeForce RTX 5090, 12.0, 572.16", "To use it: update NVIDIA's driver to 580 or later, .*/cu132"),
    ],
)
def test_a_card_that_torch_cannot_use_is_named_with_the_remedy(card, advice, tmp_path, monkeypatch, caplog):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{card}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(InputError, match=advice):
        find_device.choose_device("cuda")
    assert find_device.choose_device("auto") == CPU
    assert f"This machine has an {card.split(',')[0]}" in caplog.text
    caplog.clear()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (find_device.choose_device("auto"), caplog.text) == (CPU, "")


def test_a_device_whose_step_is_not_the_cpus_is_passed_over_unless_it_is_asked_for(monkeypatch, caplog):
    monkeypatch.setattr(find_device, "_best_device", lambda: "mps")
    monkeypatch.setattr(find_device.torch, "ones", lambda size, device: torch.zeros(size))
    monkeypatch.setattr(find_device, "wrong_step", lambda _: None)
    assert find_device.choose_device("auto").type == "mps"
    monkeypatch.setattr(find_device, "wrong_step", lambda _: "a training step differs")
    assert find_device.choose_device("auto") == CPU
    assert "a training step differs" in caplog.text
    with pytest.raises(InputError, match="mps cannot be used: a training step differs"):
        find_device.choose_device("mps")


@pytest.mark.parametrize("mode", [partial(torch.autocast, "cpu"), torch.inference_mode, partial(torch.device, "meta")])
def test_a_host_programs_modes_change_no_prediction(mode):
    weights, image = untrained("mask"), np.asarray(scene("any"))
    [expected] = load(weights, "cpu").predict(image, 0)
    with mode():
        detector = load(weights, "cpu")
        [found] = detector.predict(image, 0)
        assert_array_equal(found.masks, expected.masks)
    for each in (found, *detector.predict(image, 0)):
        assert_array_equal(each.boxes, expected.boxes)
    assert expected.masks.any()


def test_only_a_command_changes_how_its_process_allocates(monkeypatch, rcnn, shapes):
    monkeypatch.setattr(process_state, "_keep_freed_memory", changed := Mock())
    load(untrained(), "cpu").predict(np.zeros((32, 32, 3), np.uint8))
    assert not changed.called
    rcnn("predict", untrained(), next(shapes.rglob("*.jpg")), "--device", "cpu")
    assert changed.called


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


def test_cudnns_lack_of_an_algorithm_is_passed_on_and_other_errors_are_not_taken_for_a_lack_of_memory():
    assert "try --plain" in out_of_memory_or_raise(
        RuntimeError("GET was unable to find an engine to execute this computation")
    )
    with pytest.raises(RuntimeError, match="mismatch"):
        out_of_memory_or_raise(RuntimeError("size mismatch"))


@pytest.mark.parametrize(
    ("size", "rule"), [((1332, 600), "floored"), ((600, 1332), "eight_bit"), ((1334, 600), "one_scale")]
)
def test_no_resize_samples_past_its_input_which_a_gpu_would_not_clamp(size, rule):
    class Reach(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "upsample" in str(operator):
                planes, lengths, _, *scales = args
                excess.extend((new - 0.5) / by - 0.5 - old for new, by, old in zip(lengths, scales, planes.shape[2:]))
            return operator(*args, **kwargs or {})

    excess = []
    with Reach():
        interpolate(torch.zeros(*size[::-1], 3), resize_transform(np.array(size), 800, 1333, rule), rule)
    assert max(excess) < 0
