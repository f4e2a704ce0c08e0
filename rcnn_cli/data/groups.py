"""Rows that fall into groups, where an array holds each row's group."""

import numpy as np

from rcnn_cli.data.dataset import Array


def rows_by(groups: Array, count: int) -> list[Array]:
    """Return the rows of each of `count` groups, in their order."""
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.searchsorted(groups[order], np.arange(1, count)))


def highest(values: Array, groups: Array, count: int, partners: Array) -> tuple[Array, Array]:
    """Return the highest of `values` in each of `count` groups and the partner that goes with it, or 0 and -1."""
    order = np.lexsort((-values, groups))
    first = order[np.diff(groups[order], prepend=-1) > 0]
    best, partner = np.zeros(count), np.full(count, -1)
    best[groups[first]], partner[groups[first]] = values[first], partners[first]
    return best, partner


def linked(groups: Array, left: Array, right: Array) -> Array:
    """Return `groups` after merging the group of `left[i]` with that of `right[i]`, for each i (union-find)."""
    groups = groups.copy()
    while (apart := groups[left] != groups[right]).any():
        ends = groups[left[apart]], groups[right[apart]]
        np.minimum.at(groups, np.maximum(*ends), np.minimum(*ends))
        while ((shorter := groups[groups]) != groups).any():
            groups = shorter
    return groups
