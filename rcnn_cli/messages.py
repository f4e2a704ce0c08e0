"""What the program tells its user when something is off: two errors, and a log for notes and warnings."""

import logging
import re
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from tqdm import tqdm

log = logging.getLogger("rcnn")

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class InputError(Exception):
    """Something the user gave is wrong. The message names the file, the key or annotation, and the fix."""


class RunError(Exception):
    """A run that began with good input could not go on."""


def printable(text: str) -> str:
    """Spell out the characters with which a file or class name could steer a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


@cache
def bar_class() -> "type[tqdm[Any]]":
    """tqdm, without the thread that it would leave running, or the semaphore that fixes how processes are started."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0

    Bar.set_lock(threading.RLock())
    return Bar


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = {logging.WARNING: "warning: ", logging.ERROR: "error: "}.get(record.levelno, "")
        bar_class().write(label + printable(record.getMessage()), file=sys.stderr)  # which keeps a bar below the text


def log_to_terminal() -> None:
    """For a process that is ours alone."""
    _show_log()
    # Pillow warns of damaged tags and of large images, for which we have checks of our own.
    warnings.filterwarnings("ignore", module=r"PIL\.(Image|TiffImagePlugin)$")
    warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")  # the kernels that depend on it choose for themselves


def _show_log() -> None:
    log.handlers, log.propagate = [_Terminal()], False
    log.setLevel(logging.INFO)


@contextmanager
def log_shown() -> Iterator[None]:
    """Show the notes of a long call on standard error, unless the calling program has said what to do with them."""
    if log.handlers or log.level or not log.propagate or (log.hasHandlers() and log.isEnabledFor(logging.INFO)):
        yield
        return
    _show_log()
    try:
        yield
    finally:
        log.handlers, log.propagate = [], True
        log.setLevel(logging.NOTSET)


def first_few(items: "Sequence[object] | NDArray[Any]", limit: int = 5) -> str:
    shown = ", ".join(_shortened(str(item).replace("\n", "\\n")) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def _shortened(text: str) -> str:
    return text if len(text) <= 300 else f"{text[:200]}...{text[-80:]}"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}"


def signed(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:+z.1f}"


def span(interval: Mapping[str, Any] | None, with_signs: bool = False) -> str:
    """An interval's `low` and `high` as percentages."""
    shown = signed if with_signs else percent
    return f"{shown(interval['low'])} to {shown(interval['high'])}" if interval and interval["low"] is not None else "-"


def costs(lost: Mapping[str, Any]) -> str:
    """A sentence on the AP50 that each kind of mistake costs, the largest first. Empty if none costs anything."""
    ranked = sorted(((each["AP50"], kind) for kind, each in lost.items() if each["AP50"] >= 0.0005), reverse=True)
    listed = ", ".join(f"{kind.replace('_', ' ')} {percent(cost)}" for cost, kind in ranked)
    return f"AP50 lost to each kind of mistake: {listed}." if ranked else ""


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} hours"


def counted(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith(("s", "x")) else "s"
    return f"{count:,} {noun}{ending}"
