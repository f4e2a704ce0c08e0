"""Printing a command's results: tables, scores and JSON."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from rcnn_cli.messages import costs, percent, printable, span

MOST_CLASSES = 20  # in a table of scores


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))


def say(text: str = "") -> None:
    print(printable(text))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """The first `left` columns are set to the left, and the rest to the right."""
    from rich.cells import cell_len

    cells = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells)]
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths)]
        filled = [cell + gap if place < left else gap + cell for place, (cell, gap) in enumerate(zip(row, gaps))]
        print("  ".join(filled).rstrip())
    print()


def print_scores(figures: dict[str, Any]) -> None:
    from rcnn_cli.metrics.summary import overall_metrics

    for task, overall in overall_metrics(figures).items():
        these = figures[task]
        print_table([task, *overall], [["all", *map(percent, overall.values())]])
        if "per_class" not in these:
            continue
        columns = ("AP", "AP50", "precision", "recall")
        rows: list[list[Any]] = [
            [name, row["objects"], *(percent(row[column]) for column in columns)]
            for name, row in these["per_class"].items()
        ]
        commonest = sorted(rows, key=lambda row: -row[1])[:MOST_CLASSES]
        print_table(["class", "objects", *columns], rows if len(rows) <= MOST_CLASSES else commonest)
        if len(rows) > MOST_CLASSES:
            say(f"Those are the commonest of {len(rows):,} classes. The report has them all.")
        if these["threshold"] is not None:
            which = "the suggested" if these["threshold"] == these.get("best_threshold", these["threshold"]) else "a"
            say(f"Precision and recall are at {which} score threshold of {these['threshold']:.2f}.")
        if lost := costs(these["lost"]):
            say(lost)
        if interval := these.get("interval"):  # a finished run of an earlier version has none
            say(f"With other images of this kind, AP would likely be from {span(interval)} (95% interval).")
        say()
