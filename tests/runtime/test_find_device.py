"""Choosing a device, and what is said of one that cannot be used."""

import os
import sys

import pytest
import torch

from rcnn_cli.messages import InputError
from rcnn_cli.runtime import find_device
from tests.support import CPU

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
