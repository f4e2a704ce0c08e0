"""What the program tells its user when something is off: two errors, and a log for notes and warnings."""

import logging
import re
from collections.abc import Sequence

log = logging.getLogger("rcnn")

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class InputError(Exception):
    """Something the user gave is wrong. The message names the file, the key or annotation, and the fix."""


class RunError(Exception):
    """A run that began with good input could not go on."""


def printable(text: str) -> str:
    """Spell out the characters with which a file or class name could steer a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def first_few(items: Sequence[object], limit: int = 5) -> str:
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def counted(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith(("s", "x")) else "s"
    return f"{count:,} {noun}{ending}"
