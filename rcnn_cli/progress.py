"""How far long work has come: a bar on a terminal, and a line now and then in a log file or a notebook.

Work that is soon over shows nothing.
"""

import logging
import os
import sys
from time import monotonic
from typing import Self

from rcnn_cli.messages import bar_class, counted, duration, log

_SECONDS_TO_FIRST_LINE = 10
_SECONDS_BETWEEN_LINES = 30


class Progress:
    def __init__(self, doing: str, total: int | None, unit: str, done: int = 0) -> None:
        self.doing, self.total, self.unit, self.done = doing, total, unit, done
        self.next_line = monotonic() + _SECONDS_TO_FIRST_LINE
        self.first: tuple[float, int] | None = None  # the time and count after the first step, which is a slow one
        # A terminal can have no size, as in some containers, and tqdm then draws nothing.
        has_room = sys.stderr.isatty() and os.get_terminal_size(sys.stderr.fileno()).columns > 0
        self.bar = bar_class()(
            desc=doing,
            total=total,
            initial=done,
            unit=unit,
            unit_scale=unit == "byte",
            delay=0.5,
            miniters=1,
            leave=False,
            dynamic_ncols=True,
            disable=not (has_room and log.level <= logging.INFO),
        )

    def advance(self, count: int = 1, status: str = "") -> None:
        self.done += count
        self.bar.set_postfix_str(status, refresh=False)
        self.bar.update(count)
        now = monotonic()
        since, done_then = self.first = self.first or (now, self.done)
        if self.bar.disable and now >= self.next_line:
            self.next_line = now + _SECONDS_BETWEEN_LINES
            parts = [counted(self.done, self.unit), status]
            if self.total:
                parts = [f"{self.done:,} of {counted(self.total, self.unit)}", status]
            if self.total and self.done > done_then:
                left = (now - since) * (self.total - self.done) / (self.done - done_then)
                parts.append(f"about {duration(left)} left")
            log.info(f"{self.doing.capitalize()}: {', '.join(filter(None, parts))}.")

    def close(self) -> None:
        self.bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
