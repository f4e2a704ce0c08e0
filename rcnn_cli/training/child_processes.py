"""Running one function in several new processes, and handing back the first's result or any one's error.

PyTorch's launchers do not suit a call from someone's program. `torch.multiprocessing.spawn` imports the caller's script
again, and cannot send a class that a notebook defines. The elastic launcher replaces the signal handlers for good.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from filelock import FileLock

from rcnn_cli.files.atomic import write_bytes
from rcnn_cli.messages import InputError, RunError, first_line, log, log_to_terminal
from rcnn_cli.runtime.distributed import LostContact
from rcnn_cli.training.signals import StopRequest


def run_in_children[T](work: Callable[[int, Path], T], count: int) -> T:
    """Each child calls `work` with its rank and a private folder that they all share."""
    with tempfile.TemporaryDirectory() as name, StopRequest() as stop, FileLock(Path(name, "parent.lock")):
        scratch = Path(name)
        try:
            torch.save(work, scratch / "work", pickle_module=cloudpickle, pickle_protocol=5)
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(f"Your code cannot be sent to other processes: {first_line(error)}") from error
        threads, level = max(1, torch.get_num_threads() // count), log.getEffectiveLevel()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}
        children: list[subprocess.Popen[bytes]] = []
        try:
            for rank in range(count):
                command = [sys.executable, "-P", "-m", __name__, name, str(rank), str(threads), str(level)]
                children.append(subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL))
            result: T = _wait_for(children, scratch, stop)
            return result
        finally:
            for child in children:
                child.kill()
                child.wait()


def _wait_for(children: list[subprocess.Popen[bytes]], scratch: Path, stop: StopRequest) -> Any:
    """Return rank 0's result, or raise the error of the first to fail. A request to stop is passed on to all."""
    outcomes: dict[int, Any] = {}
    has_passed_on = False
    while len(outcomes) < len(children):
        time.sleep(0.05)
        if stop() and not has_passed_on:
            has_passed_on = True
            for child in children:
                child.terminate()
        for rank, child in enumerate(children):
            status, file = child.poll(), scratch / f"outcome_{rank}"
            if file.exists():
                outcomes[rank] = pickle.loads(file.read_bytes())
            elif status is not None and stop():  # it was still starting
                raise KeyboardInterrupt
            elif status is not None:
                advice = "If that is -9, memory may have run out."
                outcomes[rank] = RunError(f"Training process {rank} died, with status {status}. {advice}")
        for outcome in outcomes.values():
            if isinstance(outcome, Exception) and not isinstance(outcome, LostContact):
                with suppress(subprocess.TimeoutExpired):
                    children[0].wait(10)  # it may be writing the state to resume from
                raise outcome
    if isinstance(outcomes[0], BaseException):
        raise outcomes[0]
    return outcomes[0]


def _child(scratch: Path, rank: int, threads: int, level: int) -> None:
    def end_with_parent() -> None:
        with suppress(OSError):
            FileLock(scratch / "parent.lock").acquire(poll_interval=0.2)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    log_to_terminal()
    log.setLevel(level)
    torch.set_num_threads(threads)
    try:
        work = torch.load(scratch / "work", weights_only=False)  # the parent has just written it, in a private folder
        outcome = work(rank, scratch)
    except (InputError, RunError, OSError, KeyboardInterrupt) as error:
        outcome = error
    except Exception:
        outcome = RunError(f"Training process {rank} failed.\n{traceback.format_exc()}")
    write_bytes(scratch / f"outcome_{rank}", pickle.dumps(outcome))


if __name__ == "__main__":
    _child(Path(sys.argv[1]), *map(int, sys.argv[2:]))
