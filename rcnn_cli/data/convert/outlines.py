"""Masks as polygons, for the formats and the labelling tools that hold nothing else."""

import numpy as np
from contourpy import contour_generator

from rcnn_cli.data.dataset import Array


def traced(pixels: Array, left: int, top: int, tolerance: float = 0) -> list[Array]:
    """Return a polygon [P, 2] for each piece of a mask, with its holes. Edges run midway between the pixels' centres.

    `pixels` start at `left` and `top`. Points within `tolerance` pixels of the outline without them are left out.
    """
    pieces = zip(*contour_generator(z=np.pad(pixels, 1), fill_type="OuterOffset").filled(0.5, 2))
    return [
        joined([_simplified(ring, tolerance) for ring in np.split(points, starts[1:-1])]) + np.array([left, top]) - 0.5
        for points, starts in pieces
    ]


def _simplified(ring: Array, tolerance: float) -> Array:
    """Douglas and Peucker's method (1973) on a `ring` that ends where it starts, which the result does not."""
    far = int(np.linalg.norm(ring - ring[0], axis=1).argmax())
    kept, waiting = [0, far], [(0, far), (far, len(ring) - 1)]
    while waiting:
        start, stop = waiting.pop()
        chord, between = ring[stop] - ring[start], ring[start + 1 : stop] - ring[start]
        distances = np.abs(between @ [chord[1], -chord[0]]) / np.linalg.norm(chord)
        if distances.max(initial=0) > tolerance:
            kept.append(middle := start + 1 + int(distances.argmax()))
            waiting += [(start, middle), (middle, stop)]
    return ring[sorted(kept)] if len(kept) > 2 else ring[:-1]


def joined(rings: list[Array]) -> Array:
    """Make one polygon of several, by going out to each and back along the same line, which encloses nothing."""
    whole = rings[0]
    for ring in rings[1:]:
        start = int(np.linalg.norm(whole - ring.mean(0), axis=1).argmin())
        ring = np.roll(ring, -int(np.linalg.norm(ring - whole[start], axis=1).argmin()), 0)
        whole = np.concatenate([whole[: start + 1], ring, ring[:1], whole[start:]])
    return whole
