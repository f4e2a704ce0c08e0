"""Checking that a GPU computes what the CPU does, and which fast paths work on it. Each result is cached on disk.

The checks run in a child process, because a bad kernel can leave the CUDA context unusable, or crash outright.
"""

import hashlib
import importlib.metadata
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import torch

from rcnn_cli.files.atomic import write_bytes
from rcnn_cli.files.paths import cache_folder
from rcnn_cli.messages import log
from rcnn_cli.runtime.fast_paths import NEEDS

_SECONDS = 300
_CHILD = (sys.executable, "-P", "-m", "rcnn_cli.runtime.self_test_child")
_ERROR = re.compile(r"^[\w.]*(?:Error|Exception|OutOfResources|TooSlow)\b.*", re.MULTILINE)
_HOUR = 3600
# Seconds for which a failure is cached, by its message. Those that another program on the GPU can cause expire early.
_LIFETIMES = {"out of memory|ALLOC_FAILED|busy": 0, "TooSlow|no answer|ended with status": _HOUR}
_USUAL_LIFETIME = 30 * 24 * _HOUR  # passes expire too, since a busy GPU can hide that a fast path is slow


class Verdict(msgspec.Struct):
    fault: str  # empty for a pass
    expires: float


def wrong_step(device: torch.device) -> str | None:
    """Return a message if a training step without fast paths differs between `device` and the CPU, else None."""
    fault = _faults(device, torch.float32, ("step",))["step"]
    if fault.startswith(("ArithmeticError", "NotImplementedError")):
        return fault.partition(": ")[2]
    if fault:
        log.warning(f"A step on {device} could not be compared with the CPU's: {fault}")
    return None


def passed_fast_paths(device: torch.device, dtype: torch.dtype, fast_paths: tuple[str, ...]) -> tuple[str, ...]:
    faults = _faults(device, dtype, fast_paths)
    for fast_path in fast_paths:
        if faults.get(fast_path):
            unused = " or ".join([fast_path, *(other for other in fast_paths if fast_path in NEEDS.get(other, ()))])
            path = _verdicts_file(device, dtype)
            again = f" Delete {path} to test again now." if path.exists() else ""
            log.warning(
                f"Not using {unused}, since {fast_path} failed its self-test: {faults[fast_path].rstrip('.')}.{again}"
            )
    return tuple(fast_path for fast_path in fast_paths if faults.get(fast_path) == "")


def _faults(device: torch.device, dtype: torch.dtype, checks: tuple[str, ...]) -> dict[str, str]:
    """Return each check's error message, or "" for a pass, running those that are not cached.

    A check that depends on one that failed is left out.
    """
    path, now = _verdicts_file(device, dtype), time.time()
    verdicts: dict[str, Verdict] = {}
    with suppress(OSError, msgspec.DecodeError):
        verdicts = msgspec.json.decode(path.read_bytes(), type=dict[str, Verdict])
    known = {check: verdict.fault for check, verdict in verdicts.items() if check in checks and verdict.expires > now}
    if _waiting(checks, known):
        what = "this GPU against the CPU" if "step" in checks else "the fast path on this GPU"
        log.info(f"Testing {what}. The result is remembered.")
        found = run_checks(device, dtype, checks, known)
        verdicts |= {check: Verdict(fault, now + _lifetime(fault)) for check, fault in found.items()}
        with suppress(OSError):
            write_bytes(path, msgspec.json.encode(verdicts))
        known |= found
    return {check: fault for check, fault in known.items() if not _is_blocked(check, known)}


def _lifetime(fault: str) -> float:
    return next((seconds for words, seconds in _LIFETIMES.items() if re.search(words, fault)), _USUAL_LIFETIME)


def _is_blocked(check: str, faults: dict[str, str]) -> bool:
    return any(faults.get(needed) for needed in NEEDS.get(check, ()))


def _waiting(checks: tuple[str, ...], faults: dict[str, str]) -> list[str]:
    return [check for check in checks if check not in faults and not _is_blocked(check, faults)]


def run_checks(
    device: torch.device, dtype: torch.dtype, checks: tuple[str, ...], known: dict[str, str]
) -> dict[str, str]:
    """Run the `checks` that are not in `known`, and return each one's error message, or "" for a pass.

    The child process exits at its first failure, so a new one is started for the remaining checks.
    """
    found: dict[str, str] = {}
    while waiting := _waiting(checks, known | found):
        passed = [check for check, fault in (known | found).items() if not fault]
        command = [*_CHILD, str(device), str(dtype), ",".join(passed), *waiting]
        try:
            child = subprocess.run(command, capture_output=True, timeout=_SECONDS, check=False)
        except subprocess.TimeoutExpired as late:
            said, fault = late.stdout or b"", f"no answer in {_SECONDS} s"
        else:
            if child.returncode in (-signal.SIGINT, -signal.SIGTERM):
                raise KeyboardInterrupt
            first = _ERROR.search(child.stderr.decode(errors="replace"))  # a failure may raise others as it unwinds
            said, fault = child.stdout, first[0].strip()[:300] if first else f"it ended with status {child.returncode}"
        found |= {check: "" for check in waiting if f"passed {check}".encode() in said}
        found |= dict.fromkeys([check for check in waiting if check not in found][:1], fault)
    return found


def _verdicts_file(device: torch.device, dtype: torch.dtype) -> Path:
    """Return the cache file, named by a hash of all that the results depend on, including this package's kernels."""
    is_cuda = device.type == "cuda"
    card = (torch.cuda.get_device_name(device), torch.backends.cudnn.version()) if is_cuda else platform.platform()
    libraries = ("torch", "torchvision", "triton")
    versions = [found.version for name in libraries for found in importlib.metadata.distributions(name=name)]
    # Triton needs a C compiler and Python's headers, so installing or removing them must invalidate the cache.
    has_compilers = [bool(shutil.which(name)) for name in (os.environ.get("CC", "cc"), "gcc", "clang")]
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    facts = (card, dtype, torch.__version__, versions, has_compilers, has_headers)
    package = Path(__file__).parents[1]
    files = list(package.glob("ops/**/*.py"))
    files += [package / "runtime" / f"{name}.py" for name in ("cuda_graphs", "fast_paths", "self_test_child")]
    sources = [path.read_bytes() for path in sorted(files)]
    digest = hashlib.sha256(repr(facts).encode() + b"".join(sources)).hexdigest()[:24]
    return cache_folder() / "self-test" / f"{digest}.json"
