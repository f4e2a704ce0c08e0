"""Mapping images of more than 8 bits per channel (*deep* images) to the 0..255 that the network takes.

A *level* is a raw pixel value. A thermal camera may use 500 of the 65,536 levels, so scaling by the range of the file's
type would leave only two or three shades of grey.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rcnn_cli.data.dataset import Array

PixelRange = tuple[float, ...]  # the levels that become 0 and 255; empty for all of 16 bits
_TOP = 65535
_ODD_IMAGES = 0.02  # the fraction of images, at each end, that a fitted range may leave out as outliers
_MARGIN = 0.25  # the fraction of its width by which a range is extended at an end that some pixels lie beyond
_FEW_GREYS = 20


class Extent(NamedTuple):
    """The range of pixel values in one image: `least` to `most` in all, and `low` to `high` without outliers."""

    least: float
    low: float  # `low` and `high` leave out stuck pixels, and the 0 or 65535 that stands for no data
    high: float
    most: float
    is_sixteen_bit: bool


def fits_sixteen_bits(levels: Array) -> bool:
    return levels.dtype.kind in "iu" and int(levels.min()) >= 0 and int(levels.max()) <= _TOP


def extent_of(levels: Array) -> Extent:
    """Measure `levels` [H, W, C]. A value counts towards `low` or `high` only if a whole 2x2 block reaches it."""
    finite = levels[np.isfinite(levels)]
    least, most = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    corners = [levels[y : len(levels) - 1 + y : 2, x : levels.shape[1] - 1 + x : 2] for y in (0, 1) for x in (0, 1)]
    darkest, brightest = np.min(corners, 0), np.max(corners, 0)
    has_data = np.isfinite(darkest) & np.isfinite(brightest) & (darkest != 0) & (brightest != _TOP)
    low, high = (brightest[has_data].min(), darkest[has_data].max()) if has_data.any() else (np.inf, -np.inf)
    return Extent(least, float(low), float(high), most, fits_sixteen_bits(levels))


def range_for(extents: Sequence[Extent]) -> PixelRange:
    """Return a `PIXEL_RANGE` that suits these images: the empty, full range if they span half of 16 bits or more."""
    with_data = [extent for extent in extents if extent.low < np.inf]
    least, lows, highs, most, are_sixteen_bit = zip(*with_data or extents)
    low = float(np.quantile(lows, _ODD_IMAGES, method="lower"))
    high = float(np.quantile(highs, 1 - _ODD_IMAGES, method="higher"))
    margin = _MARGIN * (high - low)
    bounds = min(least), max(most)
    low, high = (max(bounds[0], low - margin), min(bounds[1], high + margin)) if high > low else bounds
    if all(are_sixteen_bit) and not 0 < high - low < _TOP / 2:
        return ()
    return low, high if high > low else low + max(1, abs(low))


def to_eight_bits(levels: Array, pixel_range: PixelRange) -> Array:
    """Scale `pixel_range` to 0..255. Values outside it are clipped, and NaN becomes black."""
    if not pixel_range and levels.shape[2] == 3:
        return (levels >> 8).astype(np.uint8)  # as Pillow itself reads 16-bit colour
    low, high = pixel_range or (0, _TOP)
    scaled = (levels.astype(np.float32).clip(low, high) - low) / ((high - low) / 255)
    return np.asarray(np.nan_to_num(scaled).round(), np.uint8)


def is_flattened(extent: Extent, pixel_range: PixelRange) -> bool:
    """Return True if converting an image to 8 bits would leave it almost no contrast.

    That is so if it lies wholly outside `pixel_range` or, where that is empty, uses only a sliver of 16 bits.
    """
    if extent.low >= extent.high:
        return False
    if pixel_range:  # using only a little of a fitted range is fine: the scene may just be empty
        return extent.high < pixel_range[0] or extent.low > pixel_range[1]
    return (extent.high - extent.low) / _TOP * 255 < _FEW_GREYS


def flattened_warning(name: object, extent: Extent, pixel_range: PixelRange) -> str:
    low, high = pixel_range or (0, _TOP)
    return (
        f"{name} has levels from {extent.least:g} to {extent.most:g}, and this model reads 16-bit pictures from "
        f"{low:g} to {high:g}, so it sees next to nothing. Give the right range, as in "
        f'PIXEL_RANGE "({extent.least:g}, {extent.most:g})".'
    )
