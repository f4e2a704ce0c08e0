"""Closing the terminal."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

from rcnn_cli.training.run_folder import RunFolder
from rcnn_cli.training.signals import StopRequest
from tests.support import log_of, start

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="there is no SIGHUP")


@pytest.mark.slow
def test_a_run_is_saved_when_its_terminal_closes(quick):
    window, terminal = os.openpty()
    log = Path("run/log.jsonl")
    with start(*quick, "SOLVER.MAX_ITER=2000", "-o", "run", stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.05)
        process.send_signal(signal.SIGHUP)
        os.close(window)  # from now on, writing to the terminal fails
    assert process.returncode == 130
    assert RunFolder(Path("run")).latest_snapshot().done == len(log_of(Path("run")))


def test_a_run_under_nohup_goes_on():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with StopRequest() as stop:
            signal.raise_signal(signal.SIGHUP)
            assert not stop()
    finally:
        signal.signal(signal.SIGHUP, before)
