"""Where and how the model runs: the device, the precision, and which faster paths are laid over the plain one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from rcnn_cli.config.schema import Config
from rcnn_cli.data.loading.to_device import ToDevice
from rcnn_cli.messages import InputError, counted, log
from rcnn_cli.model.layers import is_hooked
from rcnn_cli.ops.kernels import Kernels
from rcnn_cli.runtime.cuda_graphs import Graphs
from rcnn_cli.runtime.fast_paths import cpu_fast_paths, gpu_fast_paths, kernels_with
from rcnn_cli.runtime.find_device import choose_device
from rcnn_cli.runtime.process_state import default_modes, on_gpu, tune_process
from rcnn_cli.runtime.self_test import passed_fast_paths
from rcnn_cli.structures import Batch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Hardware(NamedTuple):
    """What the user asked for."""

    device: str = "auto"
    precision: str = "auto"
    plain: bool = False
    owns_process: bool = True  # a command does, and a call from someone's program does not


class Runtime(NamedTuple):
    device: torch.device
    precision: str = "fp32"
    fast_paths: tuple[str, ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def kernels(self) -> Kernels:
        return kernels_with(self.fast_paths)

    @contextmanager
    def active(self) -> Iterator[None]:
        """All work on the device is done within this."""
        with default_modes(), on_gpu(self.device) if self.device.type == "cuda" else nullcontext():
            yield

    def to_device(self, config: Config) -> ToDevice:
        return ToDevice(config, self.device, self.dtype, in_triton="triton" in self.fast_paths)

    def replayed[T](self, function: Callable[[Batch], T], model: nn.Module) -> Callable[[Batch], T]:
        """`function`, through CUDA graphs if they are on. A replay runs no Python, so not while `model` is hooked."""
        if "graphs" not in self.fast_paths:
            return function
        return Graphs(function, self.device, is_bypassed=partial(is_hooked, model))

    @property
    def pixels_at_once(self) -> int:
        """How large an inference batch is. A CPU gains nothing from a second image."""
        if self.device.type != "cuda":
            return 0
        return int(torch.cuda.get_device_properties(self.device).total_memory) // 1500

    def __str__(self) -> str:
        is_cuda = self.device.type == "cuda"
        name = torch.cuda.get_device_name(self.device) if is_cuda else counted(torch.get_num_threads(), "thread")
        path = f"fast path: {', '.join(self.fast_paths)}" if self.fast_paths else "plain path"
        return f"{self.device} ({name}), {self.precision}, {path}"


def start_runtime(hardware: Hardware) -> Runtime:
    runtime = _started(hardware)
    log.info(f"Device: {runtime}.")
    return runtime


def start_for_training(hardware: Hardware, bf16_on_cpu: bool) -> tuple[Runtime, Runtime]:
    """What a run learns on, and what it is scored on, which is what `rcnn eval` would take."""
    scoring = _started(hardware)
    is_free = bf16_on_cpu and hardware.precision == "auto" and not hardware.plain and scoring.device.type == "cpu"
    if not (is_free and torch.cpu.get_capabilities().get("avx512_bf16")):
        log.info(f"Device: {scoring}.")
        return scoring, scoring
    steps = _started(hardware._replace(device="cpu", precision="bf16"))
    log.info(f"Device: {steps}. Scoring is in fp32, and --precision fp32 trains in it too.")
    return steps, scoring


def _started(hardware: Hardware) -> Runtime:
    device = choose_device(hardware.device)
    precision = usual_precision(device) if hardware.precision == "auto" else hardware.precision
    if precision not in DTYPES:
        raise InputError(f"The precision must be auto, fp32, bf16 or fp16, not {precision}.")
    fast_paths = () if hardware.plain else _fast_paths(device, DTYPES[precision])
    if hardware.owns_process:
        tune_process(device)
    return Runtime(device, precision, fast_paths)


def usual_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32"
    capability = torch.cuda.get_device_capability(device)  # `is_bf16_supported` says yes to emulation too
    return "bf16" if capability >= (8, 0) else "fp16" if capability >= (7, 0) else "fp32"


def _fast_paths(device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    if device.type == "cuda":
        return passed_fast_paths(device, dtype, gpu_fast_paths(device, dtype))
    return cpu_fast_paths(dtype) if device.type == "cpu" else ()
