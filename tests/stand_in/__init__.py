"""A stand-in for CUDA, so that the GPU's code runs where there is no card.

It is a library that a new process loads ahead of CUDA's own. PyTorch's CUDA build then does all its work on the host:
dispatch, the caching allocator, streams, graph capture, and Triton's compiler and launcher. Kernels are counted and
never run. It refuses what CUDA refuses in a capture, after a fork and across cards, and its memory runs out.

**It checks no values and no time.** Every number that is read from it is 0, and a lone flag is true. There is no NCCL.
"""

import ctypes
import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
COUNTS = ("launches", "captured", "graphs", "replays", "waits", "triton", "plan_searches", "refusals")


class Machine(NamedTuple):
    capability: int = 90
    mebibytes: int = 80_000
    cards: int = 1
    has_triton: bool = True
    has_compiler: bool = True


MACHINES = {
    "h100": Machine(),
    "8gb": Machine(86, 7_400),
    "t4": Machine(75, 15_000),
    "no_triton": Machine(86, 7_400, has_triton=False),
    "no_compiler": Machine(has_compiler=False),
    "two_cards": Machine(cards=2),
}


def _headers():
    """The folders of CUDA's headers. Its wheel lacks the compiler's own, which Triton brings."""
    wanted = {"nvidia-cuda-runtime": "nvidia/cu13/include", "triton": "triton/backends/nvidia/include"}
    return [
        found.locate_file(folder)
        for name, folder in wanted.items()
        for found in list(importlib.metadata.distributions(name=name))[:1]
    ]


def why_not():
    """What keeps the stand-in from being built here, if anything."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return "the stand-in for CUDA needs Linux and g++"
    if sum(folder.is_dir() for folder in _headers()) < 2:
        return "the stand-in for CUDA needs a build of torch for CUDA 13"
    return None


@cache
def _built():
    """The folder of the library, which is compiled once for each version of its source and of torch."""
    sources = b"".join(path.read_bytes() for path in sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp")]))
    digest = hashlib.sha256(sources + importlib.metadata.version("torch").encode()).hexdigest()[:12]
    folder = ROOT / ".stand_in_cache" / digest
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "libcuda.so.1").exists():
            options = ["-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"]
            options += [f"-I{headers}" for headers in _headers()]
            subprocess.run(["g++", *options, HERE / "stand_in.cpp", "-o", folder / "new", "-ldl"], check=True)
            (folder / "new").rename(folder / "libcuda.so.1")
    return folder


def environment(machine, scratch):
    """For a process that is to see `machine`. What its self-test concludes stays in `scratch`, far from a real card."""
    folder = _built()
    variables = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"} | {
        "LD_PRELOAD": folder / "libcuda.so.1",
        "PYTHONPATH": os.pathsep.join(map(str, [HERE / "site", ROOT, *filter(None, [os.getenv("PYTHONPATH")])])),
        "RCNN_CACHE": scratch / "cache",
        "STAND_IN_CAPABILITY": machine.capability,
        "STAND_IN_CARDS": machine.cards,
        "STAND_IN_MIB": machine.mebibytes,
        "STAND_IN_TRITON": int(machine.has_triton),
        "TRITON_CACHE_DIR": folder / "triton",
        "TRITON_LIBCUDA_PATH": folder,
    }
    if not machine.has_compiler:  # nor anything that one has compiled before
        variables |= {"PATH": scratch, "TRITON_CACHE_DIR": scratch / "triton"}
        variables.pop("CC", None)
    return {name: str(value) for name, value in variables.items()}


def is_loaded():
    return "STAND_IN_CARDS" in os.environ


def machine():
    """Within such a process, what it sees."""
    capability, mebibytes, cards, triton = (
        int(os.environ[f"STAND_IN_{name}"]) for name in ("CAPABILITY", "MIB", "CARDS", "TRITON")
    )
    return Machine(capability, mebibytes, cards, bool(triton), bool(shutil.which("gcc")))


def counts():
    """Within such a process, what has happened so far. `launches` are outside graphs, and `captured` inside."""
    count = ctypes.CDLL("libcuda.so.1").stand_in_count
    count.restype = ctypes.c_long
    names = [*COUNTS, *(f"launches_on_{card}" for card in range(int(os.environ["STAND_IN_CARDS"])))]
    return Counter({name: count(name.encode()) for name in names})
