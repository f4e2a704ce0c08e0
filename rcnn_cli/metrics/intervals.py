"""How much an AP, or the difference between two, owes to the chance of which images were scored.

Random halves of the images are scored. They differ from the whole by as much as the whole would from other images of
its kind (McCarthy 1969), and in simulation their intervals hold the truth more often than the bootstrap's, whose
repeated images understate how much a rare class varies. Matching is done once, since a half only leaves images out.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from rcnn_cli.data.dataset import Array, Dataset
from rcnn_cli.data.formats.coco_results import Results
from rcnn_cli.data.groups import rows_by
from rcnn_cli.metrics.coco import DetectionMatches, Figures

FEWEST_IMAGES = 5  # that must show a class, or any object, for its interval to mean anything
_DRAWS = 200
_BIAS_OVER_ITS_GROWTH = 1 / (2**0.5 - 1)  # on halving the images, if it goes as one over their square root
_AT_ONCE = 1_000_000  # numbers


class Resampled(NamedTuple):
    """Each class's AP and, last, their mean."""

    aps: Array  # [classes + 1, 1 + draws], with the images as they are first; NaN where there is nothing to find
    images: Array  # [classes + 1], how many have something to find

    def interval(self, row: int, estimate: float | None, least_spread: float = 2) -> Figures | None:
        """Return the 95% interval about a row's `estimate`, or None if too few images bear on it."""
        count, (whole, *draws) = int(self.images[row]), self.aps[row]
        if estimate is None or count < FEWEST_IMAGES:
            return None
        # AP comes out too high on few images, and more so on half of them. So that end is moved out.
        bias = float(np.nanmean(draws) - whole) * _BIAS_OVER_ITS_GROWTH
        # The halves may all agree, yet any one image could have gone the other way.
        reach = _students_t(count - 1) * max(float(np.nanstd(draws, ddof=1)), least_spread * abs(estimate) / count)
        return {"low": estimate - max(bias, 0) - reach, "high": estimate - min(bias, 0) + reach}

    def ap_interval(self, row: int, ap: float | None) -> Figures | None:
        """`interval`, allowing for one more image that is all wrong or all right, since no half has an unseen kind."""
        if not (ends := self.interval(row, ap, least_spread=0)):
            return None
        share = 1 / (int(self.images[row]) + 1)
        return {"low": max(ends["low"], 0) * (1 - share), "high": min(ends["high"], 1) * (1 - share) + share}


def _students_t(freedom: int) -> float:
    """The 97.5th percentile of Student's t, by its series in 1 / `freedom`. From 4 on, it is within 0.01."""
    z = NormalDist().inv_cdf(0.975)
    terms = (z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return sum(term / freedom**power for power, term in enumerate(terms))


def draws_of(image_count: int) -> Array:
    """Which images are in each draw, [images, 1 + draws]: all, and then random halves, the same for every model."""
    halves = np.tile(np.arange(image_count)[:, None] % 2 == 0, _DRAWS)
    return np.hstack([np.ones((image_count, 1), bool), np.random.default_rng(0).permuted(halves, axis=0)])


def resample(dataset: Dataset, results: Results, matches: Sequence[DetectionMatches], drawn: Array) -> Resampled:
    """Score each draw in `drawn`, from the `matches` at every IoU threshold. `results` are in rank order."""
    objects, size = dataset.objects[~dataset.objects.is_crowd], len(dataset.classes) + 1
    is_ignored = np.stack([~each.counted for each in matches], 1)
    is_right = np.stack([each.objects >= 0 for each in matches], 1) & ~is_ignored
    aps, images = np.full((size, drawn.shape[1]), np.nan), np.zeros(size, int)
    classes = zip(rows_by(objects.labels - 1, size - 1), rows_by(results.labels - 1, size - 1))
    for row, (wanted, found) in enumerate(classes):
        if len(wanted):
            counts = drawn[objects.images[wanted]].sum(0)
            sums = _precision_sums(drawn, results.images[found], is_right[found], is_ignored[found])
            np.divide(sums, counts, out=aps[row], where=counts > 0)
            images[row] = len(np.unique(objects.images[wanted]))
    present = np.isfinite(aps).sum(0)
    np.divide(np.nansum(aps, 0), present, out=aps[-1], where=present > 0)
    images[-1] = len(np.unique(objects.images))
    return Resampled(aps, images)


def _precision_sums(drawn: Array, images: Array, is_right: Array, is_ignored: Array) -> Array:
    """For each draw, one class's AP times its number of objects. The flags are [detections, IoU thresholds].

    AP is the area under the whole curve here, of which COCO's 101 points are a sample.
    """
    sums = np.zeros(drawn.shape[1])
    # The curve steps only at a right detection. Between those, it is enough to know how many others there were.
    steps = np.flatnonzero((is_right | is_ignored).any(1))
    if not is_right.any():
        return sums
    images = images[: steps[-1] + 1]
    width = max(1, _AT_ONCE // max(len(images), is_right[steps].size))
    for start in range(0, len(sums), width):
        counts = drawn[:, start : start + width][images]
        seen = counts.cumsum(0, np.float32)[steps, None]
        counts = counts[steps, None].astype(np.float32)  # [steps, 1, draws]
        if is_ignored.any():
            seen = seen - (counts * is_ignored[steps, :, None]).cumsum(0)
        hits = counts * is_right[steps, :, None]  # [steps, thresholds, draws]
        precision = hits.cumsum(0) / seen.clip(min=1)
        best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
        sums[start : start + width] = (hits * best_from_here).sum(0, np.float64).mean(0)
    return sums
