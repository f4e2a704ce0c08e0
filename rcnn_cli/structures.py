"""The tensors that pass between the data, the model's stages and the caller.

Code that moves these (to a device, into a CUDA graph, back to the host) goes by their structure and not by a list of
fields. So a new field is declared here, made in one place and read in another, and nothing in between changes.
"""

from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

_ABSENT = torch.empty(0, device="cpu")


def map_tensors[T](change: Callable[..., Any], nested: T, *others: T) -> T:
    """`nested` tuples, lists and dicts with each tensor changed. `change` also gets the like tensors of `others`."""
    changed: T = tree_map(change, nested, *others)
    return changed


def tensors_of(nested: object) -> list[Tensor]:
    """The tensors in `nested` tuples, lists and dicts, in a fixed order."""
    return tree_leaves(nested)


def with_tensors[T](nested: T, tensors: Iterable[Tensor]) -> T:
    """The reverse of `tensors_of`: `nested`, with these in the place of its own."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), nested)


class Batch(NamedTuple):
    """What the model is given. Boxes here are in each image's original pixels. Inference needs only the first four."""

    pixels: Tensor  # [B, 3, H, W] channels last, normalised; each image is at the top left of the canvas
    sizes: Tensor  # [B, 2], after resizing
    original_sizes: Tensor  # [B, 2]
    scales: Tensor  # [B, 2], from original to resized pixels
    seeds: Tensor = _ABSENT  # [B], from which the anchors and RoIs of each image are drawn
    proposals: Tensor = _ABSENT  # [B, P, 4], from a file, for Fast R-CNN
    has_proposal: Tensor = _ABSENT  # [B, P]
    gt_boxes: Tensor = _ABSENT  # [B, G, 4]
    gt_labels: Tensor = _ABSENT  # [B, G]
    gt_valid: Tensor = _ABSENT  # [B, G]
    gt_masks: Tensor = _ABSENT  # [B, G, S, S], each drawn over its own extent
    gt_extents: Tensor = _ABSENT  # [B, G, 4], the bounding box of each mask
    gt_keypoints: Tensor = _ABSENT  # [B, G, J, 3]: x, y, and above 0 if the point is labelled
    extras: dict[str, Tensor] = {}  # noqa: RUF012  [B, G, ...] each: further targets, from a user's `augment`

    def rows(self, start: int, stop: int) -> Self:
        """The images from `start` up to `stop`."""
        return map_tensors(lambda tensor: tensor[start:stop], self)


class Proposals(NamedTuple):
    """Boxes that may hold an object, best first."""

    boxes: Tensor  # [B, R, 4] in network-input pixels; zeros where not valid
    scores: Tensor  # [B, R]
    valid: Tensor  # [B, R]


class Detections(NamedTuple):
    """A batch's detections, best first, padded to D an image."""

    boxes: Tensor  # [B, D, 4], in the image's original pixels
    scores: Tensor  # [B, D]
    labels: Tensor  # [B, D], from 1
    valid: Tensor  # [B, D]
    top_score: Tensor  # [B], before any threshold, which tells how far an empty result was from finding anything
    # [B, D, ...] each, from further heads: "masks" are probabilities [M, M] over the box, and "keypoints" are [J, 3].
    extras: dict[str, Tensor]

    def by_image(self) -> "list[ImageDetections]":
        """Without the padding. The tensors must be on the host."""
        real = (self.valid & self.boxes.isfinite().all(2)).numpy()
        fields = map_tensors(Tensor.numpy, {name: getattr(self, name) for name in ImageDetections._fields})
        return [
            ImageDetections(**map_tensors(itemgetter(image), fields)).select(rows) for image, rows in enumerate(real)
        ]


class ImageDetections(NamedTuple):
    """One image's `Detections`, as arrays with no padding."""

    boxes: NDArray[Any]
    scores: NDArray[Any]
    labels: NDArray[Any]
    top_score: float
    extras: dict[str, NDArray[Any]]

    def select(self, rows: NDArray[Any] | slice) -> Self:
        return map_tensors(lambda field: field[rows] if np.ndim(field) else float(field), self)
