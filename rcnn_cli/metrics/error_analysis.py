"""What a detector gets wrong, at an IoU of 0.5: which detections and objects, and which classes it confuses."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rcnn_cli.data.dataset import Array, Dataset
from rcnn_cli.data.formats.coco_results import Results
from rcnn_cli.metrics.coco import DetectionMatches, Figures, evaluator, matches
from rcnn_cli.metrics.crowded import in_pieces

Cell = tuple[int, int, int]  # the true class, the detected one, and a count; classes from 0, with the background last
_LARGEST_MATRIX = 100  # classes


class Verdicts(NamedTuple):
    """True positives, false positives and missed objects, among the detections that score at least `threshold`.

    A detection on a crowd region is neither right nor wrong.
    """

    threshold: float | None
    best_threshold: float | None  # where F1 is highest; None if no detection is right
    true_positive: Array  # a flag for each detection
    false_positive: Array
    missed: Array  # a flag for each object

    def of_classes(self, dataset: Dataset, results: Results) -> list[Figures]:
        size = len(dataset.classes) + 1
        right, wrong = (
            np.bincount(results.labels[flags], minlength=size)[1:].tolist()
            for flags in (self.true_positive, self.false_positive)
        )
        missed = np.bincount(dataset.objects.labels[self.missed], minlength=size)[1:].tolist()
        return [
            {"objects": hits + misses, "precision": _share(hits, hits + false), "recall": _share(hits, hits + misses)}
            for hits, false, misses in zip(right, wrong, missed)
        ]


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def classify_detections(
    found: DetectionMatches, dataset: Dataset, results: Results, threshold: float | None
) -> Verdicts:
    """Classify the `results` that score at least `threshold` or, if that is None, the score of the best F1."""
    counted, objects = found
    missed = ~dataset.objects.is_crowd
    best = _best_threshold(results.scores[counted], objects[counted] >= 0, int(missed.sum()))
    threshold = best if threshold is None else threshold
    counted = counted & (results.scores >= (-np.inf if threshold is None else threshold))
    missed[objects[counted & (objects >= 0)]] = False
    return Verdicts(threshold, best, counted & (objects >= 0), counted & (objects < 0), missed)


def _best_threshold(scores: Array, is_right: Array, objects: int) -> float | None:
    """Return the score threshold that gives the highest F1, or None if no detection is right."""
    if not is_right.any():
        return None
    order = np.argsort(-scores)
    f1 = 2 * np.cumsum(is_right[order]) / (np.arange(1, len(scores) + 1) + objects)
    can_cut = np.append(np.diff(scores[order]) < 0, True)  # not between equal scores
    return float(scores[order][(f1 * can_cut).argmax()])


def confusion(dataset: Dataset, results: Results) -> list[Cell]:
    """The cells of the confusion matrix that are not 0. Detections are matched with objects of any class."""
    dataset = dataset.without_crowds()
    true, found, background = dataset.objects.labels - 1, results.labels - 1, len(dataset.classes)
    as_one = replace(dataset, classes=("object",), objects=replace(dataset.objects, labels=np.ones_like(true)))
    results = replace(results, labels=np.ones_like(found))
    scorer = evaluator(*(in_pieces(as_one, results, "bbox") or (as_one, results)), "bbox", max(1, len(results)))
    scorer.evaluate()
    objects = matches(scorer, len(results)).objects
    missed = np.delete(true, objects[objects >= 0])
    counts = Counter(zip(np.append(true, background)[objects].tolist(), found.tolist()))
    counts.update((label, background) for label in missed.tolist())
    return sorted((*cell, count) for cell, count in counts.items())


def confusion_figures(classes: Sequence[str], cells: list[Cell]) -> Figures:
    """Return the confusion matrix for `metrics.json`.

    With many classes only its non-zero cells are listed, since its size is quadratic.
    """
    names = [*classes, None]
    if len(classes) > _LARGEST_MATRIX:
        return {"classes": names, "cells": [list(cell) for cell in cells]}
    matrix = [[0] * len(names) for _ in names]
    for true, found, count in cells:
        matrix[true][found] = count
    return {"classes": names, "matrix": matrix}
