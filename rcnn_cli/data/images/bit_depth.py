"""Images of more than 8 bits (*deep* ones): which of their levels to spread over the network's 0..255.

A thermal camera may use 500 of the 65,536 levels, so scaling by the file's type would leave two or three.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rcnn_cli.data.dataset import Array

PixelRange = tuple[float, ...]  # the levels that become 0 and 255; empty for all of 16 bits
_TOP = 65535
_ODD_IMAGES = 0.02  # this share at each end may lie outside a range
_MARGIN = 0.25  # of a range, added at an end that some pixels lie beyond
_FEW_GREYS = 20


class Extent(NamedTuple):
    """The levels that one image uses."""

    least: float
    low: float  # `low` and `high` leave out stuck pixels, and the 0 or 65535 that stands for no data
    high: float
    most: float
    is_sixteen_bit: bool


def fits_sixteen_bits(levels: Array) -> bool:
    return levels.dtype.kind in "iu" and int(levels.min()) >= 0 and int(levels.max()) <= _TOP


def extent_of(levels: Array) -> Extent:
    """Of `levels` [H, W, C]. A level counts towards `low` or `high` only if a whole block of 2x2 pixels reaches it."""
    finite = levels[np.isfinite(levels)]
    least, most = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    corners = [levels[y : len(levels) - 1 + y : 2, x : levels.shape[1] - 1 + x : 2] for y in (0, 1) for x in (0, 1)]
    darkest, brightest = np.min(corners, 0), np.max(corners, 0)
    has_data = np.isfinite(darkest) & np.isfinite(brightest) & (darkest != 0) & (brightest != _TOP)
    low, high = (brightest[has_data].min(), darkest[has_data].max()) if has_data.any() else (np.inf, -np.inf)
    return Extent(least, float(low), float(high), most, fits_sixteen_bits(levels))


def range_for(extents: Sequence[Extent]) -> PixelRange:
    """The range that suits these images. If they fill half of 16 bits, that is all of them."""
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
    """Levels outside the range are clipped, and one that is not a number is black."""
    if not pixel_range and levels.shape[2] == 3:
        return (levels >> 8).astype(np.uint8)  # as Pillow itself reads 16-bit colour
    low, high = pixel_range or (0, _TOP)
    scaled = (levels.astype(np.float32).clip(low, high) - low) / ((high - low) / 255)
    return np.asarray(np.nan_to_num(scaled).round(), np.uint8)


def is_flattened(extent: Extent, pixel_range: PixelRange) -> bool:
    """Whether an image loses its contrast: it lies outside a fitted range, or uses a sliver of an unfitted one."""
    if extent.low >= extent.high:
        return False
    if pixel_range:  # an empty scene may use little of it, and is none the worse
        return extent.high < pixel_range[0] or extent.low > pixel_range[1]
    return (extent.high - extent.low) / _TOP * 255 < _FEW_GREYS


def flattened_warning(name: object, extent: Extent, pixel_range: PixelRange) -> str:
    low, high = pixel_range or (0, _TOP)
    return (
        f"{name} has levels from {extent.least:g} to {extent.most:g}, and this model reads 16-bit pictures from "
        f"{low:g} to {high:g}, so it sees next to nothing. Give the right range, as in "
        f'PIXEL_RANGE "({extent.least:g}, {extent.most:g})".'
    )
