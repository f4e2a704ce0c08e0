"""Choosing the device, and saying why a GPU that is there cannot be used."""

import csv
import os
import re
import subprocess
import warnings

import torch

from rcnn_cli.messages import InputError, first_line, log
from rcnn_cli.runtime.self_test import wrong_step

_INSTALL = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/"
_OLDEST_CARD, _OLDEST_DRIVER = 7.5, 580  # the lowest compute capability and driver version for CUDA 13
_NEWEST_CARD = 9.0  # the highest compute capability for CUDA 12.6


def choose_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,2})?", name):
        raise InputError(f"The device must be auto, cpu, cuda, cuda:N or mps, not {name}.")
    device = torch.device(_best_device() if name == "auto" else "cuda:0" if name == "cuda" else name)
    if not (fault := _fault(device)):
        return device
    if name != "auto":
        raise InputError(f"The device {name} cannot be used: {fault}\nGive --device cpu, or leave it to choose.")
    log.warning(f"This runs on the CPU, because the GPU cannot be used: {fault}")
    return torch.device("cpu")


def _best_device() -> str:
    """Return the device for `auto`. A GPU that PyTorch cannot see is chosen too, so the user is told why it fails."""
    if _gpu_count() or nvidia_card():
        return "cuda:0"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _gpu_count() -> int:
    with warnings.catch_warnings(action="ignore"):
        return torch.cuda.device_count()


def _fault(device: torch.device) -> str | None:
    """Return why `device` cannot be used, or None if it works.

    A GPU can be visible and yet too old for this build's kernels, or run them and compute wrong results.
    """
    if device.type == "cpu":
        return None
    try:
        (torch.ones(2, device=device) * 2).sum().item()
    except (RuntimeError, AssertionError, ImportError) as error:
        is_busy_or_absent = re.search("out of memory|busy|invalid device ordinal", str(error))
        return first_line(error) + ("" if device.type != "cuda" or is_busy_or_absent else _install_advice())
    if fault := wrong_step(device):
        return f"{fault}.\nNewer libraries may mend that: pip install --upgrade torch torchvision"
    return None


def nvidia_card() -> tuple[str, float, int] | None:
    """Return the first GPU's name, compute capability and driver version from `nvidia-smi`, or None."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # the user has hidden them
        return None
    command = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10, check=True)
        name, capability, driver = next(csv.reader(listed.stdout.splitlines()), [])
        return name, float(capability), int(driver.partition(".")[0])
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _install_advice() -> str:
    if not (card := nvidia_card()):
        return ""
    name, capability, driver = card
    if capability <= _NEWEST_CARD and (capability < _OLDEST_CARD or driver < _OLDEST_DRIVER):
        remedy = f"{_INSTALL}cu126"
    elif driver < _OLDEST_DRIVER:
        remedy = f"update NVIDIA's driver to {_OLDEST_DRIVER} or later, and then {_INSTALL}cu132"
    else:
        remedy = f"{_INSTALL}cu132"
    return f"\nThis machine has an {name}, which torch {torch.__version__} cannot use. To use it: {remedy}"
