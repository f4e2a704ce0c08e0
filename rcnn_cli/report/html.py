"""`report.html`: one page that opens offline. This gathers what the template shows."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from rcnn_cli.files.atomic import write_bytes, write_json
from rcnn_cli.messages import costs, counted, percent, signed, span
from rcnn_cli.metrics.error_analysis import Cell
from rcnn_cli.metrics.summary import Analysis, Scores, main_figures, overall_metrics
from rcnn_cli.report import svg_charts
from rcnn_cli.report.gallery import galleries
from rcnn_cli.report.scenes import badness, scenes

METRICS = "metrics.json"
REPORT = "report.html"
_LARGEST_MATRIX = 24  # classes; beyond that the commonest confusions are listed

Record = dict[str, Any]


def write_report(folder: Path, scores: Scores, log: Sequence[Record] = (), iterations: int = 0) -> None:
    """Write `metrics.json` and `report.html` into `folder`.

    A training run also passes its `log`, and the number of `iterations` that the scored weights were trained for.
    """
    write_json(folder / METRICS, scores.figures)
    page = {
        "scored": scores.figures["scored"],
        "figures": scores.figures,
        "overall": overall_metrics(scores.figures),
        "iterations": iterations,
        "length": len(log),
        "charts": _training_charts(log),
        "size": (svg_charts.WIDTH, svg_charts.HEIGHT),
        "worst": [],
    }
    if boxes := scores.analyses.get("bbox"):
        dataset = scores.dataset
        page |= {
            "labels": {name: label for label, name in enumerate(dataset.classes, 1)},
            "classes": _classes(scores, boxes),
            "crops": galleries(dataset, boxes),
            "confusion": _confusion(dataset.classes, boxes.confusion),
            "worst": scenes([(dataset, boxes)], badness(dataset, boxes)),
        }
    write_page(folder / REPORT, "report.html.jinja", page)


def write_page(path: Path, template: str, content: Record) -> None:
    """Whatever is in `content` stays text. The browser is told to run our one script, and to fetch nothing."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": percent, "counted": counted, "signed": signed, "span": span, "costs": costs}
    script = Path(__file__).with_name("page.js").read_text("utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = environment.get_template(template).render(content, script=script, script_hash=script_hash)
    write_bytes(path, page.encode(errors="replace"))


def _training_charts(log: Sequence[Record]) -> list[svg_charts.Chart]:
    if not log:
        return []

    def series(name: str) -> svg_charts.Points:
        lines = [line for line in log if line.get(name) is not None]
        return [line["iteration"] + 1 for line in lines], [line[name] for line in lines]

    scored = [main_figures(line["metrics"]) for line in log if "metrics" in line]
    names = scored[-1] if scored else ()
    scores = {name: (series("metrics")[0], [100 * each[name] for each in scored]) for name in names}
    return [
        svg_charts.chart("Loss", {"training": series("loss"), "validation": series("val_loss")}),
        svg_charts.chart("Score on the validation data", dict(scores)),
        svg_charts.chart(
            "Terms of the loss",
            {name.removeprefix("loss_"): series(name) for name in log[0] if name.startswith("loss_")},
        ),
        svg_charts.chart("Learning rate", {"rate": series("lr")}),
    ]


def _classes(scores: Scores, boxes: Analysis) -> list[Record]:
    """Return the figures of each class that has objects or detections, from the lowest AP to the highest.

    Its precision-recall curves, at IoU 0.5 and 0.75, are 101 SVG points in a 100 x 100 square.
    """
    classes = []
    for label, name in enumerate(scores.dataset.classes, 1):
        row = scores.figures["bbox"]["per_class"].get(name)
        if row and (row["objects"] or row["precision"] is not None):
            curves = boxes.curves.precision[[0, 5], :, label - 1, 0, -1].tolist() if row["objects"] else []
            points = [" ".join(f"{x},{100 - 100 * y:.0f}" for x, y in enumerate(curve)) for curve in curves]
            classes.append(row | {"label": label, "name": name, "curves": points})
    return sorted(classes, key=lambda row: 2 if row["AP"] is None else row["AP"])


def _confusion(classes: Sequence[str], cells: Sequence[Cell]) -> Record:
    background = len(classes)
    seen = sorted({place for true, found, _ in cells for place in (true, found)} - {background})
    if len(seen) <= _LARGEST_MATRIX:
        counts = {(true, found): count for true, found, count in cells}
        rows = [[counts.get((true, found), 0) for found in (*seen, background)] for true in (*seen, background)]
        return {"names": [classes[place] for place in seen], "rows": rows, "pairs": None}
    mixed = [cell for cell in cells if cell[0] != cell[1] and background not in cell[:2]]
    commonest = sorted(mixed, key=lambda cell: -cell[2])[:20]
    return {"pairs": [(classes[true], classes[found], count) for true, found, count in commonest]}
