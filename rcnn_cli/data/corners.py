"""Arithmetic on boxes [..., 4] in NumPy, for work on the host. The model has its own, in ops/boxes.py."""

import numpy as np

from rcnn_cli.data.dataset import Array


def area(boxes: Array) -> Array:
    return np.asarray((boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(-1))


def intersection(a: Array, b: Array) -> Array:
    return np.concatenate([np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:])], -1)


def iou(a: Array, b: Array) -> Array:
    shared = area(intersection(a, b))
    return np.asarray(shared / (area(a) + area(b) - shared).clip(min=1e-9))
