"""How much an AP, or the difference between two, owes to the chance of which images were scored.

This is the bootstrap (Efron 1979): the images are drawn again with replacement, many times, and each draw is scored.
Matching is done once, since a draw only changes how often each image counts.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from rcnn_cli.data.dataset import Array, Dataset
from rcnn_cli.data.formats.coco_results import Results
from rcnn_cli.metrics.coco import Figures, Matches
from rcnn_cli.metrics.overlaps import rows_by

FEWEST_IMAGES = 5  # that must show a class, or any object, for its interval to mean anything
_DRAWS = 200
_AT_ONCE = 1_000_000  # numbers


class Resampled(NamedTuple):
    """Each class's AP and, last, their mean."""

    aps: Array  # [classes + 1, 1 + draws], with the images as they are first; NaN where there is nothing to find
    images: Array  # [classes + 1], how many have something to find

    def interval(self, row: int, estimate: float | None) -> Figures | None:
        """Return the 95% interval about a row's `estimate`, or None if too few images bear on it."""
        count, (whole, *draws) = int(self.images[row]), self.aps[row]
        if estimate is None or count < FEWEST_IMAGES:
            return None
        # AP comes out too high on few images, by about as much as it does on the draws. So that end is moved out.
        bias = float(np.nanmean(draws) - whole)
        reach = _students_t(count - 1) * float(np.nanstd(draws, ddof=1)) * (count / (count - 1)) ** 0.5
        return {"low": estimate - max(bias, 0) - reach, "high": estimate - min(bias, 0) + reach}


def _students_t(freedom: int) -> float:
    """The 97.5th percentile of Student's t, by its series in 1 / `freedom`. From 4 on, it is within 0.01."""
    z = NormalDist().inv_cdf(0.975)
    terms = (z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return sum(term / freedom**power for power, term in enumerate(terms))


def draws_of(image_count: int) -> Array:
    """How often each image counts in each draw, [images, 1 + draws]. They are the same for every model."""
    rng = np.random.default_rng(0)
    drawn = [np.bincount(rng.integers(image_count, size=image_count), minlength=image_count) for _ in range(_DRAWS)]
    return np.stack([np.ones(image_count, int), *drawn], 1, dtype=np.uint8, casting="unsafe")


def resample(dataset: Dataset, results: Results, matches: Sequence[Matches], weights: Array) -> Resampled:
    """Score each draw in `weights`, from the `matches` at every IoU threshold. `results` are in rank order."""
    objects, size = dataset.objects[~dataset.objects.is_crowd], len(dataset.classes) + 1
    is_right = np.stack([each.objects >= 0 for each in matches], 1) & np.stack([each.counted for each in matches], 1)
    is_ignored = np.stack([~each.counted for each in matches], 1)
    aps, images = np.full((size, weights.shape[1]), np.nan), np.zeros(size, int)
    classes = zip(rows_by(objects.labels - 1, size - 1), rows_by(results.labels - 1, size - 1))
    for row, (wanted, found) in enumerate(classes):
        if len(wanted):
            counts = weights[objects.images[wanted]].sum(0)
            sums = _precision_sums(weights, results.images[found], is_right[found], is_ignored[found])
            np.divide(sums, counts, out=aps[row], where=counts > 0)
            images[row] = len(np.unique(objects.images[wanted]))
    present = np.isfinite(aps).sum(0)
    np.divide(np.nansum(aps, 0), present, out=aps[-1], where=present > 0)
    images[-1] = len(np.unique(objects.images))
    return Resampled(aps, images)


def _precision_sums(weights: Array, images: Array, is_right: Array, is_ignored: Array) -> Array:
    """For each draw, one class's AP times its number of objects. The flags are [detections, IoU thresholds].

    AP is the area under the whole curve here, of which COCO's 101 points are a sample.
    """
    sums = np.zeros(weights.shape[1])
    # The curve steps only at a right detection. Between those, it is enough to know how many others there were.
    steps = np.flatnonzero((is_right | is_ignored).any(1))
    if not is_right.any():
        return sums
    images = images[: steps[-1] + 1]
    width = max(1, _AT_ONCE // max(len(images), is_right[steps].size))
    for start in range(0, len(sums), width):
        counts = weights[:, start : start + width][images]
        seen = counts.cumsum(0, np.float32)[steps, None]
        counts = counts[steps, None].astype(np.float32)  # [steps, 1, draws]
        if is_ignored.any():
            seen = seen - (counts * is_ignored[steps, :, None]).cumsum(0)
        hits = counts * is_right[steps, :, None]  # [steps, thresholds, draws]
        precision = hits.cumsum(0) / seen.clip(min=1)
        best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
        sums[start : start + width] = (hits * best_from_here).sum(0, np.float64).mean(0)
    return sums
