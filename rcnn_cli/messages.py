"""What the program tells its user when something is off: two errors, and a log for notes and warnings."""

import logging
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

log = logging.getLogger("rcnn")

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class InputError(Exception):
    """Something the user gave is wrong. The message names the file, the key or annotation, and the fix."""


class RunError(Exception):
    """A run that began with good input could not go on."""


def printable(text: str) -> str:
    """Spell out the characters with which a file or class name could steer a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # which keeps a progress bar below the text

        label = {logging.WARNING: "warning: ", logging.ERROR: "error: "}.get(record.levelno, "")
        tqdm.write(label + printable(record.getMessage()), file=sys.stderr)


def log_to_terminal() -> None:
    log.handlers = [_Terminal()]
    log.propagate = False
    log.setLevel(logging.INFO)


def first_few(items: "Sequence[object] | NDArray[Any]", limit: int = 5) -> str:
    shown = ", ".join(_shortened(str(item).replace("\n", "\\n")) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def _shortened(text: str) -> str:
    return text if len(text) <= 300 else f"{text[:200]}...{text[-80:]}"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} hours"


def counted(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith(("s", "x")) else "s"
    return f"{count:,} {noun}{ending}"
