"""CSV files that a spreadsheet opens with every name as it was written."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from rcnn_cli.files.atomic import atomic_write

_WHOLE_NUMBER = re.compile(r"0|[1-9][0-9]{0,10}")  # which a spreadsheet shows as it is
_NOT_TEXT = re.compile(r"(?is)[\s=+\-@\uff1d\uff0b\uff0d\uff20'].*|\.?[0-9][0-9\s.,:/+\-e%]*|true|false")


def as_text(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet would take for a formula, a date or another number."""
    return f"'{name}" if _NOT_TEXT.fullmatch(name) and not _WHOLE_NUMBER.fullmatch(name) else name


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` after a first column, `rank`, that counts them.

    Excel needs the byte order mark. In a reader that expects none it sticks to the first name, which is then just that.
    """
    with atomic_write(path) as partial, partial.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["rank", *columns])
        writer.writerows([rank, *row] for rank, row in enumerate(rows, 1))
