"""Ctrl-C, SIGTERM and SIGHUP as a request to stop at the next step, when there is a whole state to save."""

import os
import signal
import stat
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

_SIGHUP = getattr(signal, "SIGHUP", None)  # the terminal or ssh session has closed; Windows has no such signal


def _termination_signals() -> list[signal.Signals]:
    """Under `nohup`, SIGHUP is ignored, and stays so."""
    hangup = [_SIGHUP] if _SIGHUP and signal.getsignal(_SIGHUP) != signal.SIG_IGN else []
    return [signal.SIGTERM, *hangup]


def interrupt_on_signals() -> None:
    """Make SIGTERM and SIGHUP raise `KeyboardInterrupt`, so that a command tidies up as it does after Ctrl-C."""

    def interrupt(number: int, _: object) -> None:
        _mute_after_hangup(number)
        raise KeyboardInterrupt

    for number in _termination_signals():
        signal.signal(number, interrupt)


def _mute_after_hangup(number: int) -> None:
    """Writing to a terminal that has closed, or to a `tee` that ended with it, is an error. Log files stay open."""
    if number == _SIGHUP:
        with Path(os.devnull).open("wb") as nowhere:
            for descriptor in (1, 2):
                if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                    os.dup2(nowhere.fileno(), descriptor)


class StopRequest:
    """Calling it tells whether a signal has come. A second Ctrl-C, over a second after the first, stops at once."""

    def __init__(self, answers: bool = True) -> None:
        """With `answers`, it tells the user that Ctrl-C was heard."""
        self.answers = answers
        self.came_at: float | None = None

    def __enter__(self) -> Self:
        # Only the main thread gets signals. A handler that is None was set outside Python, and could not be put back.
        is_main = threading.current_thread() is threading.main_thread()
        numbers = [
            number for number in (signal.SIGINT, *_termination_signals()) if signal.getsignal(number) is not None
        ]
        self.handlers = {number: signal.signal(number, self._receive) for number in numbers if is_main}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def __call__(self) -> bool:
        return self.came_at is not None

    def _receive(self, number: int, _: object) -> None:
        _mute_after_hangup(number)
        if self.came_at is None:
            self.came_at = time.monotonic()
            if number == signal.SIGINT and self.answers:
                with suppress(OSError):  # not through the log, which the signal may have broken into
                    os.write(2, b"\nSaving after this step. Ctrl-C again stops at once.\n")
        elif number == signal.SIGINT and time.monotonic() - self.came_at > 1:
            raise KeyboardInterrupt
