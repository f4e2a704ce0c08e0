"""Starting, stopping and comparing training runs."""

import signal
import time
from pathlib import Path

from safetensors.torch import load_file
from torch.testing import assert_close

from rcnn_cli.training.logger import RunLogger
from rcnn_cli.training.run_folder import RunFolder
from tests.support import log_of

LONGER = ["SOLVER.MAX_ITER=30", "TRAIN.SNAPSHOT_ITERS=3", "TEST.EVAL_PERIOD=10"]


def wait_for(condition, process=None):
    deadline = time.monotonic() + 120
    while not condition() and not (process and process.poll() is not None):
        assert time.monotonic() < deadline
        time.sleep(0.001)


def lines_in(run):
    return len(RunFolder(Path(run)).lines())


def children_of(pid):
    return [int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(")")[2].split()[0] != "Z"


def assert_same_run(run, expected):
    for name in ("model_final.safetensors", "model_best.safetensors"):
        assert_close(load_file(run / name), load_file(expected / name), atol=0, rtol=0)
    untimed = [[line | {"seconds": 0} for line in log_of(each)] for each in (run, expected)]
    assert untimed[0] == untimed[1]


def interrupted(rcnn, arguments, at, monkeypatch, action=lambda: signal.raise_signal(signal.SIGINT), status=130):
    add = RunLogger.add
    with monkeypatch.context() as patch:
        patch.setattr(RunLogger, "add", lambda self, line: (add(self, line), line["iteration"] + 1 == at and action()))
        return rcnn(*arguments, "-o", "run", status=status)
