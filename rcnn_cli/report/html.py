"""`report.html`: one page that opens offline. This gathers what the template shows."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from rcnn_cli.data.dataset import Array, Objects
from rcnn_cli.data.file_names import without_local_folders
from rcnn_cli.data.formats.coco_results import Results
from rcnn_cli.data.images.decode import ImageError, read_image
from rcnn_cli.files.atomic import write_bytes, write_json
from rcnn_cli.messages import counted, percent
from rcnn_cli.metrics.error_analysis import Verdicts
from rcnn_cli.metrics.summary import Scores, brief, main_figures
from rcnn_cli.report import svg_charts

METRICS = "metrics.json"
REPORT = "report.html"
_WORST_IMAGES = 8
_SIDE = 560
_MOST_BOXES = 150
_LARGEST_MATRIX = 24  # classes; beyond that the commonest confusions are listed

Record = dict[str, Any]


def write_report(folder: Path, scores: Scores, log: Sequence[Record] = (), iterations: int = 0) -> None:
    """Write `metrics.json` and `report.html` into `folder`.

    A training run also passes its `log`, and the number of `iterations` that the scored weights were trained for.
    """
    write_json(folder / METRICS, scores.figures)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": percent, "counted": counted}
    page = environment.get_template("report.html.jinja").render(
        scored=scores.figures["scored"],
        figures=scores.figures,
        overall=brief(scores.figures),
        iterations=iterations,
        length=len(log),
        charts=_training_charts(log),
        size=(svg_charts.WIDTH, svg_charts.HEIGHT),
        curves=_precision_curves(scores),
        confusion=_confusion(scores),
        worst=_worst_images(scores, scores.verdicts) if scores.verdicts else [],
    )
    write_bytes(folder / REPORT, page.encode(errors="replace"))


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


def _precision_curves(scores: Scores) -> list[Record]:
    """Return each class's precision-recall curves at IoU 0.5 and 0.75, as 101 SVG points in a 100 x 100 square."""
    if scores.curves is None:
        return []
    curves = []
    for place, name in enumerate(scores.dataset.classes):
        loose, tight = scores.curves.precision[[0, 5], :, place, 0, -1]
        if loose[0] >= 0:
            points = [
                " ".join(f"{x},{100 - 100 * y:.0f}" for x, y in enumerate(curve.tolist())) for curve in (loose, tight)
            ]
            curves.append({"name": name, "loose": points[0], "tight": points[1]})
    return curves


def _confusion(scores: Scores) -> Record | None:
    if "bbox" not in scores.figures:
        return None
    classes, cells = scores.dataset.classes, scores.confusion
    background = len(classes)
    seen = sorted({place for true, found, _ in cells for place in (true, found)} - {background})
    if len(seen) <= _LARGEST_MATRIX:
        counts = {(true, found): count for true, found, count in cells}
        rows = [[counts.get((true, found), 0) for found in (*seen, background)] for true in (*seen, background)]
        return {"names": [classes[place] for place in seen], "rows": rows, "pairs": None}
    mixed = [cell for cell in cells if cell[0] != cell[1] and background not in cell[:2]]
    commonest = sorted(mixed, key=lambda cell: -cell[2])[:20]
    return {"pairs": [(classes[true], classes[found], count) for true, found, count in commonest]}


def _worst_images(scores: Scores, verdicts: Verdicts) -> list[Record]:
    images = scores.dataset.images
    missed = np.bincount(scores.dataset.objects.images[verdicts.missed], minlength=len(images))
    wrong = np.bincount(scores.results.images[verdicts.wrong], minlength=len(images))
    mistakes = (missed + wrong) * images.sizes.all(1)
    return [
        {"missed": int(missed[image]), "wrong": int(wrong[image]), **_panels(scores, verdicts, image)}
        for image in np.argsort(-mistakes, kind="stable")[:_WORST_IMAGES]
        if mistakes[image]
    ]


def _panels(scores: Scores, verdicts: Verdicts, image: int) -> Record:
    """An image's thumbnail, with its objects and its detections in the thumbnail's pixels."""
    dataset, results = scores.dataset, scores.results
    images, objects = dataset.images, dataset.objects
    size = (images.sizes[image] * _SIDE / images.sizes[image].max()).round().clip(min=1).astype(int)
    zoom = np.tile(size / images.frames[image], 2)

    def boxes(table: Objects | Results, shown: Array, is_bad: Array) -> list[Record]:
        rows = np.flatnonzero((table.images == image) & shown)[:_MOST_BOXES]
        return [
            {
                "box": (table.boxes_xywh[row] * zoom).round(1).tolist(),
                "name": dataset.classes[table.labels[row] - 1],
                "score": float(table.scores[row]) if isinstance(table, Results) else None,
                "is_bad": bool(is_bad[row]),
            }
            for row in sorted(rows, key=is_bad.__getitem__)  # mistakes are drawn last, on top
        ]

    return {
        "name": without_local_folders(images.names[image]),
        "size": size.tolist(),
        "jpeg": _thumbnail(images.paths[image], images.upright[image], (size[0], size[1])),
        "truth": boxes(objects, ~objects.is_crowd, verdicts.missed),
        "found": boxes(results, verdicts.right | verdicts.wrong, verdicts.wrong),
    }


def _thumbnail(path: bytes, upright: bool, size: tuple[int, int]) -> str | None:
    with suppress(ImageError):
        encoded = io.BytesIO()
        read_image(path, upright, min(size)).image.resize(size).save(encoded, "JPEG", quality=75)
        return base64.b64encode(encoded.getvalue()).decode()
    return None
