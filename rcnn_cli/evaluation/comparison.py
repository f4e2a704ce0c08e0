"""Whether one model is better than another on the same images, or only luckier.

Both are scored on the same draws of the images (see metrics/intervals.py). An image that is hard for one is mostly
hard for the other, so their difference is known far more closely than either score.
"""

from pathlib import Path

import numpy as np

from rcnn_cli.data.dataset import Dataset
from rcnn_cli.files.atomic import write_json
from rcnn_cli.messages import InputError, counted, log, percent, span
from rcnn_cli.metrics.coco import Figures, Task
from rcnn_cli.metrics.intervals import FEWEST_IMAGES, Resampled
from rcnn_cli.metrics.summary import Scores
from rcnn_cli.report.html import write_page
from rcnn_cli.report.scenes import badness, scenes

PAGE, _FIGURES = "comparison.html", "comparison.json"
WRITTEN = (PAGE, _FIGURES)


def write_comparison(folder: Path, a: Scores, b: Scores) -> Figures:
    """Return the figures of both, and their `difference`: that of the boxes, with any other task's under its name."""
    if not (a.analyses and b.analyses):
        raise InputError("Only detections on annotated data can be compared, and not an RPN's proposals.")
    _require_same_data(a.dataset, b.dataset)
    differences = {task: difference(a, b, task) for task in a.analyses if task in b.analyses}
    if "keypoints" in differences and a.figures["keypoints"]["sigmas"] != b.figures["keypoints"]["sigmas"]:
        log.warning("The keypoints are not compared, since A and B have other KRCNN.OKS_SIGMAS. Give those for both.")
        del differences["keypoints"]
    others = {task: figures for task, figures in differences.items() if task != "bbox"}
    verdict = _verdict(differences["bbox"], len(a.dataset.images))
    figures = {"a": a.figures, "b": b.figures, "difference": differences["bbox"] | others, "verdict": verdict}
    write_json(folder / _FIGURES, figures)
    boxes = [each.analyses["bbox"] for each in (a, b)]
    apart = np.abs(badness(a.dataset, boxes[0]) - badness(b.dataset, boxes[1]))
    shown = scenes([(a.dataset, boxes[0]), (b.dataset, boxes[1])], apart)
    write_page(folder / PAGE, "comparison.html.jinja", figures | {"differences": differences, "scenes": shown})
    return figures


def _require_same_data(a: Dataset, b: Dataset) -> None:
    def content(dataset: Dataset) -> list[object]:
        objects, classes = dataset.objects, [name.casefold() for name in dataset.classes]
        columns = dataset.images.names, objects.images, objects.boxes_xywh, objects.is_crowd
        return [*(column.tolist() for column in columns), [classes[label - 1] for label in objects.labels.tolist()]]

    if content(a) != content(b):
        raise InputError(
            f"A was scored on {counted(len(a.images), 'image')} of {a.source}, and B on other images or labels: "
            f"{len(b.images):,} of {b.source}. Name one file for both with --data."
        )


def difference(a: Scores, b: Scores, task: Task) -> Figures:
    """B's AP less A's, with its interval: over all classes, and for each that has objects."""
    resampled = [each.analyses[task].resampled for each in (a, b)]

    def between(first: Figures, second: Figures, rows: tuple[int, int]) -> Figures:
        gap = None if first["AP"] is None else second["AP"] - first["AP"]
        paired = Resampled(
            (resampled[1].aps[rows[1]] - resampled[0].aps[rows[0]])[None], resampled[0].images[[rows[0]]]
        )
        ends = paired.interval(0, gap)
        better = ends and ("B" if ends["low"] > 0 else "A" if ends["high"] < 0 else None)
        return {
            "AP": gap,
            **(ends or {"low": None, "high": None}),
            "a": first["AP"],
            "b": second["AP"],
            "better": better,
        }

    # Each model numbers the classes in its own way, but the objects are the same ones.
    rows = np.unique([a.dataset.objects.labels - 1, b.dataset.objects.labels - 1], axis=1).T.tolist()
    of_a, of_b = a.figures[task], b.figures[task]
    per_class = {
        name: between(of_a["per_class"][name], of_b["per_class"][b.dataset.classes[second]], (first, second))
        for first, second in rows
        if (name := a.dataset.classes[first]) in of_a["per_class"]
    }
    return between(of_a, of_b, (-1, -1)) | {"per_class": per_class}


def _verdict(gap: Figures, images: int) -> str:
    scores = f"A scores {percent(gap['a'])} AP and B {percent(gap['b'])}."
    if gap["low"] is None:
        return f"{scores} With objects in fewer than {FEWEST_IMAGES} images, nothing can be said of which is better."
    interval = f"95% interval for B less A: {span(gap, with_signs=True)}"
    if gap["better"]:
        return f"{scores} {gap['better']} is better, by more than chance ({interval})."
    return f"{scores} On {counted(images, 'image')}, that difference could be chance ({interval})."
