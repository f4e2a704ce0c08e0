"""What the checks of a data set found, collected so that one run shows every problem."""

import logging
from collections.abc import Sequence
from typing import Literal, NamedTuple

from rcnn_cli.data.dataset import Array
from rcnn_cli.messages import InputError, counted, first_few, log

Level = Literal["note", "warning", "error"]


class Finding(NamedTuple):
    level: Level
    message: str


class Findings:
    def __init__(self) -> None:
        self.found: list[Finding] = []

    def add(self, level: Level, source: str, message: str) -> None:
        finding = Finding(level, f"{source}: {message}")
        if finding not in self.found:  # one file may be read for both training and validation
            self.found.append(finding)

    def group(
        self, level: Level, source: str, names: Sequence[object] | Array, noun: str, what: str, outcome: str
    ) -> None:
        """Add one finding that lists `names`, if there are any: "2 boxes with no area (7, 9). Left out"."""
        if len(names):
            self.add(level, source, f"{counted(len(names), noun)} {what} ({first_few(names)}). {outcome}")

    @property
    def errors(self) -> list[str]:
        return [finding.message for finding in self.found if finding.level == "error"]

    def report(self) -> None:
        """Log the notes and warnings, then raise `InputError` if there are errors."""
        for level, message in self.found:
            if level != "error":
                log.log(logging.WARNING if level == "warning" else logging.INFO, message)
        if self.errors:
            raise InputError("\n".join(self.errors))
