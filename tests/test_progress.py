"""Progress bars on a terminal, and progress lines in a log."""

import os
import pty
import sys
import termios

import pytest

from rcnn_cli import progress
from rcnn_cli.messages import log_to_terminal
from rcnn_cli.progress import Progress


def test_a_log_gets_a_line_after_ten_seconds_and_then_every_thirty(monkeypatch, capsys):
    log_to_terminal()
    seconds = iter(range(0, 1000, 5))
    monkeypatch.setattr(progress, "monotonic", lambda: next(seconds))
    with Progress("training", 100, "iteration", done=50) as resumed:
        for _ in range(9):
            resumed.advance(status="loss 1")
    assert capsys.readouterr().err.splitlines() == [
        "Training: 52 of 100 iterations, loss 1, about 4 min left.",
        "Training: 58 of 100 iterations, loss 1, about 4 min left.",
    ]


def test_a_slow_first_step_is_left_out_of_the_estimate(monkeypatch, capsys):
    log_to_terminal()
    monkeypatch.setattr(progress, "monotonic", iter([0, 100, 130]).__next__)
    with Progress("training", 4, "iteration") as shown:
        shown.advance()
        shown.advance()
    assert capsys.readouterr().err.splitlines() == [
        "Training: 1 of 4 iterations.",
        "Training: 2 of 4 iterations, about 60 s left.",
    ]


@pytest.mark.parametrize(("size", "has_bar"), [((24, 80), True), ((0, 0), False)])
def test_only_a_terminal_with_room_gets_a_bar(size, has_bar, monkeypatch):
    screen, end = pty.openpty()
    termios.tcsetwinsize(end, size)
    with os.fdopen(screen), os.fdopen(end, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        with Progress("training", 10, "iteration") as shown:
            assert shown.bar.disable != has_bar
