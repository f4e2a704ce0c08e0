"""The tensors that pass between the data, the model's stages and the caller."""

from collections.abc import Callable
from typing import NamedTuple, Self

from torch import Tensor


class Batch(NamedTuple):
    """What the model is given. Boxes here are in each image's own pixels. Inference reads no ground truth."""

    pixels: Tensor  # [B, 3, H, W] channels last, normalised; each image is at the top left of the canvas
    sizes: Tensor  # [B, 2], resized
    original_sizes: Tensor  # [B, 2]
    scales: Tensor  # [B, 2]
    seeds: Tensor  # [B]
    proposals: Tensor  # [B, P, 4], the stored ones
    has_proposal: Tensor  # [B, P]
    gt_boxes: Tensor  # [B, G, 4]
    gt_labels: Tensor  # [B, G]
    gt_valid: Tensor  # [B, G]
    gt_masks: Tensor  # [B, G, S, S], drawn over...
    gt_extents: Tensor  # [B, G, 4]

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(*map(change, self))

    def rows(self, start: int, stop: int) -> Self:
        return self.map(lambda tensor: tensor[start:stop])


class Proposals(NamedTuple):
    boxes: Tensor  # [B, R, 4] in network-input pixels; zeros where not valid
    scores: Tensor  # [B, R]
    valid: Tensor  # [B, R]


class Detections(NamedTuple):
    """Best first, with D slots an image."""

    boxes: Tensor  # [B, D, 4], in the image's own pixels
    scores: Tensor  # [B, D]
    labels: Tensor  # [B, D], from 1
    valid: Tensor  # [B, D]
    top_score: Tensor  # [B], before any threshold: the thing to know when nothing is found
    masks: Tensor  # [B, D, M, M], probabilities over each box; M is 0 with no mask head
