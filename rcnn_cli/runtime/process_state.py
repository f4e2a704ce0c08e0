"""Settings that hold for a whole process. A program that calls `load` keeps its own, and the commands choose theirs."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rcnn_cli.messages import InputError

_CUDA_FLAGS = (
    (torch.backends.cudnn, "enabled", True),
    (torch.backends.cudnn, "deterministic", True),
    (torch.backends.cudnn, "benchmark", False),  # choosing algorithms by timing them would differ from run to run
    (torch.backends.cudnn.conv, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
    (torch.backends.cuda.matmul, "fp32_precision", "ieee"),
)
# For a backbone with attention. cuDNN's is left out: it builds a plan for each shape, and images come in many.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_TURN = threading.RLock()
_HEADROOM = 256 << 20  # bytes, for what CUDA allocates behind PyTorch's back


@contextmanager
def default_modes() -> Iterator[None]:
    """Set aside the calling thread's autocast, inference mode and default device, which the model does not expect."""
    if torch.get_default_dtype() != torch.float32:  # it is the whole process's, so it cannot be set aside
        raise InputError("rcnn needs PyTorch's default type to be float32: torch.set_default_dtype(torch.float32)")
    has_gradients, is_on_cpu = torch.is_grad_enabled(), torch.get_default_device().type == "cpu"
    with (
        torch._C._DisableAutocast(),  # for every kind of device
        torch.inference_mode(False),
        torch.set_grad_enabled(has_gradients),
        nullcontext() if is_on_cpu else torch.device("cpu"),  # which slows every operator a little
    ):
        yield


@contextmanager
def on_gpu(device: torch.device) -> Iterator[None]:
    """Within, `device` is current and computes repeatably. Afterwards all is as it was.

    Threads take turns, because the flags are the whole process's, and graphs share their inputs and their memory.
    """
    # Autograd's own thread would gain nothing on one card, and can still be at work when the process exits.
    with _TURN, torch.cuda.device(device), torch.autograd.set_multithreading_enabled(False):
        changed = [(owner, name, was) for owner, name, value in _CUDA_FLAGS if (was := getattr(owner, name)) != value]
        try:
            for owner, name, value in _CUDA_FLAGS:
                setattr(owner, name, value)
            with sdpa_kernel(_ATTENTION):
                yield
        finally:
            for owner, name, was in changed:
                setattr(owner, name, was)


def tune_process(device: torch.device) -> None:
    """For a process that is ours alone."""
    if device.type == "cpu":
        _keep_freed_memory()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if platform.system() == "Windows" or "microsoft" in platform.release().lower():
            _stay_on_the_card(device)


def _keep_freed_memory() -> None:
    """glibc hands every large block back to the system, and each page of the next step's then has to be faulted in."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, (1 << 31) - 1)


def _stay_on_the_card(device: torch.device) -> None:
    """When a card is full, Windows' driver (WSL's too) goes on in system memory, many times slower and with no error.

    With a limit, PyTorch raises the error itself, and the step is then cut down to fit.
    """
    free, total = torch.cuda.mem_get_info(device)
    share = max(0, free + torch.cuda.memory_reserved(device) - _HEADROOM) / total
    torch.cuda.set_per_process_memory_fraction(min(share, torch.cuda.get_per_process_memory_fraction(device)), device)
