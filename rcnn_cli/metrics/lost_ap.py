"""What each kind of mistake costs each class, at an IoU of 0.5. The kinds and their mending are TIDE's (Bolya et al.
2020): a kind's cost is the AP50 that mending all of its cases, and nothing else, would gain.
"""

from typing import NamedTuple

import numpy as np
from hotcoco.metrics import average_precision

from rcnn_cli.data.dataset import Array, Dataset
from rcnn_cli.data.formats.coco_results import Results
from rcnn_cli.data.groups import highest, rows_by
from rcnn_cli.metrics.coco import DetectionMatches, Figures
from rcnn_cli.metrics.overlaps import MATCH, NEAR_MISS, Overlaps

KINDS = ("missed", "wrong_class", "loose_box", "wrong_class_and_box", "duplicate", "background")
MISSED, WRONG_CLASS, LOOSE_BOX, WRONG_CLASS_AND_BOX, DUPLICATE, BACKGROUND = range(len(KINDS))


class Mistakes(NamedTuple):
    kinds: Array  # of each detection, as its place in `KINDS`; -1 if it is right or does not count
    meant: Array  # the object that a detection would have found but for its class or its box, or -1
    missed: Array  # a flag for each object that no detection found, or meant


def mistakes_of(dataset: Dataset, found: DetectionMatches, near: Overlaps) -> Mistakes:
    near = near[~dataset.objects.is_crowd[near.objects]]
    (own, of_own), (other, of_other) = (
        highest(some.ious, some.detections, len(found.objects), some.objects)
        for some in (near[near.same_class], near[~near.same_class])
    )
    tests = {
        -1: ~found.counted | (found.objects >= 0),
        LOOSE_BOX: (own >= NEAR_MISS) & (own <= MATCH),
        WRONG_CLASS: other >= MATCH,
        DUPLICATE: own >= MATCH,
        BACKGROUND: other <= NEAR_MISS,
    }
    kinds = np.select(list(tests.values()), list(tests), WRONG_CLASS_AND_BOX)
    meant = np.select([kinds == LOOSE_BOX, kinds == WRONG_CLASS], [of_own, of_other], -1)
    is_seen = np.isin(np.arange(len(dataset.objects)), np.concatenate([found.objects, meant]))
    return Mistakes(kinds, meant, ~dataset.objects.is_crowd & ~is_seen)


def lost_ap(
    dataset: Dataset, results: Results, found: DetectionMatches, mistakes: Mistakes
) -> tuple[Figures, list[Figures]]:
    """Return each kind's cost and number of cases: over all classes, and for each. `results` are in rank order."""
    objects, size = dataset.objects, len(dataset.classes) + 1
    wanted = np.bincount(objects.labels[~objects.is_crowd], minlength=size)
    missed = np.bincount(objects.labels[mistakes.missed], minlength=size)
    is_right = found.objects >= 0

    def ap50(labels: Array, counted: Array, is_right: Array, wanted: Array) -> Array:
        return np.array(
            [
                average_precision(results.scores[rows], is_right[rows], count) if count and len(rows) else 0.0
                for rows, count in zip(rows_by(labels * counted, size), wanted.tolist())
            ]
        )

    # Of the detections that meant an object which none found, the best becomes right. Other mistakes are removed.
    could_be_right = np.flatnonzero((mistakes.meant >= 0) & ~np.isin(mistakes.meant, found.objects))
    best = np.zeros(len(results), bool)
    best[could_be_right[np.unique(mistakes.meant[could_be_right], return_index=True)[1]]] = True
    true_labels = np.append(objects.labels, 0)[mistakes.meant]
    before = ap50(results.labels, found.counted, is_right, wanted)
    gains, counts = [], []
    for kind in range(len(KINDS)):
        cases = mistakes.kinds == kind
        mended = cases & best
        labels, counted = np.where(mended, true_labels, results.labels), found.counted & (mended | ~cases)
        gains.append((ap50(labels, counted, is_right | mended, wanted - missed * (kind == MISSED)) - before).clip(0))
        counts.append(missed if kind == MISSED else np.bincount(results.labels[cases], minlength=size))

    def figures(gains: Array, counts: Array) -> Figures:
        return {kind: {"AP50": gain, "count": n} for kind, gain, n in zip(KINDS, gains.tolist(), counts.tolist())}

    by_class = np.transpose(gains), np.transpose(counts)
    overall = figures(by_class[0].sum(0) / max(1, np.count_nonzero(wanted)), by_class[1].sum(0))
    return overall, list(map(figures, *by_class))[1:]
