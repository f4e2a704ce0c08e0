"""The labels that a model's detections cast doubt on, ranked by how likely each is to be a mistake.

A model learns what most labels say, so it disagrees with the few wrong ones, even among those that it was trained on.
"""

from dataclasses import dataclass

import numpy as np
from hotcoco.primitives import bbox_iou

from rcnn_cli.data.dataset import Array, Dataset, Table
from rcnn_cli.data.formats.coco_results import Results
from rcnn_cli.data.groups import highest, rows_by
from rcnn_cli.metrics.overlaps import MATCH, Overlaps

KINDS = ("wrong_class", "loose_box", "spurious", "missing")
_LEAST_SCORE, _LEAST_CLASS_SCORE = 0.1, 0.03  # to be listed
# On all kinds but the first. A model gets a box wrong, or misses an object, far more often than it insists on a wrong
# class. This and the other numbers here were chosen with experiments/label_noise.py.
_WEIGHT = 0.5


@dataclass(frozen=True)
class Suspects(Table):
    kinds: Array  # places in `KINDS`
    objects: Array  # the row of the label, or -1 where one is missing
    detections: Array  # the row of the detection that speaks against it, or -1 for a spurious label
    scores: Array  # from 0 to 1

    def __len__(self) -> int:
        return len(self.scores)


def find_suspects(dataset: Dataset, results: Results, near: Overlaps) -> Suspects:
    """Return the suspects, the likeliest first. A label is listed once: for its class, or else its likeliest kind."""
    objects = dataset.objects
    is_crowd = objects.is_crowd[near.objects]
    in_crowd = np.isin(np.arange(len(results)), near.detections[is_crowd & near.same_class & (near.ious >= MATCH)])
    evidence = _Evidence(dataset, results, near[~is_crowd])
    doubts, witnesses = map(np.stack, zip(evidence.wrong_class(), evidence.loose_box(), evidence.spurious()))
    is_of_class = (doubts[0] >= _LEAST_SCORE) | (doubts.max(0) < _LEAST_SCORE)
    kinds, rows = np.where(is_of_class, 0, doubts.argmax(0)), np.arange(len(objects))
    of_labels = Suspects(kinds, rows, witnesses[kinds, rows], doubts[kinds, rows] * ~objects.is_crowd)
    rows, scores = np.arange(len(results)), evidence.missing() * ~in_crowd
    # A detection that shows a label to be loose does not also show that one is missing.
    scores[np.isin(rows, of_labels.detections[of_labels.scores >= np.append(scores, 0)[of_labels.detections]])] = 0
    of_gaps = Suspects(np.full_like(rows, KINDS.index("missing")), np.full_like(rows, -1), rows, scores)
    suspects = Suspects.joined([of_labels, _one_for_each_place(of_gaps[scores >= _LEAST_SCORE], results)])
    suspects = suspects[suspects.scores >= np.where(suspects.kinds == 0, _LEAST_CLASS_SCORE, _LEAST_SCORE)]
    return suspects[np.argsort(-suspects.scores, kind="stable")]


class _Evidence:
    """The doubt of each kind. For a label, it comes with the detection that raises it."""

    def __init__(self, dataset: Dataset, results: Results, near: Overlaps) -> None:
        self.objects, self.results, self.near = dataset.objects, results, near
        self.scores = results.scores.clip(0, 1)
        count, own = len(results), near[near.same_class]
        self.best_iou, closest = highest(near.ious, near.detections, count, near.objects)
        self.own_iou, self.closest_own = highest(own.ious, own.detections, count, own.objects)
        self.is_closest = closest[near.detections] == near.objects

    def _strongest(self, weights: Array) -> tuple[Array, Array]:
        """For each label, the highest of its detections' scores times `weights`, and that detection."""
        near = self.near
        return highest(self.scores[near.detections] * weights, near.objects, len(self.objects), near.detections)

    def wrong_class(self) -> tuple[Array, Array]:
        """The model gives the object another class, and no label of that class accounts for the detection."""
        near = self.near
        own = self._strongest((near.ious >= MATCH) & near.same_class)[0]
        is_unexplained = ~near.same_class & (near.ious > self.own_iou[near.detections])
        other, witness = self._strongest(is_unexplained * np.interp(near.ious, [0.3, 0.9], [0, 1]))
        return np.sqrt(other) * other / (other + own).clip(min=1e-9), witness

    def loose_box(self) -> tuple[Array, Array]:
        """The model is sure of the object and its class, and puts the box elsewhere, with no rival on the label."""
        near = self.near
        sureness, witness = self._strongest(self.closest_own[near.detections] == near.objects)
        rival = self._strongest(near.same_class * np.interp(near.ious, [0.55, 0.75], [0, 1]))[0]
        is_elsewhere = np.interp(np.append(self.own_iou, 1)[witness], [0.15, 0.3, 0.55, 0.7], [0, 1, 1, 0])
        return _WEIGHT * sureness * is_elsewhere * (1 - rival / sureness.clip(min=1e-9)).clip(min=0) ** 2, witness

    def spurious(self) -> tuple[Array, Array]:
        """The model sees nothing there, though it finds most objects of that class and size."""
        support = self._strongest(np.interp(self.near.ious, [0.1, MATCH], [0, 1]) * self.is_closest)[0]
        is_seen = support >= 0.1
        sides = np.sqrt(self.objects.boxes_xywh[:, 2:].prod(1).clip(min=1))
        peers = np.unique([self.objects.labels, np.log2(sides).round()], axis=1, return_inverse=True)[1]
        share_seen = np.bincount(peers, is_seen) / (np.bincount(peers) + 1)
        return _WEIGHT * share_seen[peers] ** 2 * np.exp(-support / 0.1), np.full(len(support), -1)

    def missing(self) -> Array:
        """The model is sure of an object that no label is near."""
        return np.asarray(_WEIGHT * self.scores**2 * np.interp(self.best_iou, [0.15, MATCH], [1, 0]))


def _one_for_each_place(gaps: Suspects, results: Results) -> Suspects:
    """Of the detections of one unlabelled object, which may differ in class, keep the likeliest."""
    gaps, kept = gaps[np.argsort(-gaps.scores, kind="stable")], np.ones(len(gaps), bool)
    images = np.unique(results.images[gaps.detections], return_inverse=True)[1]
    for rows in rows_by(images, int(images.max(initial=0)) + 1):
        boxes = results.boxes_xywh[gaps.detections[rows]]
        for place in range(1, len(rows)):
            earlier = boxes[:place][kept[rows[:place]]]
            kept[rows[place]] = bbox_iou(boxes[[place]], earlier, np.zeros(len(earlier), bool)).max() < MATCH
    return gaps[kept]
