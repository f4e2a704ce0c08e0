"""What is done to an image on its way to the network: a region may be cut out and mirrored, and is then resized.

It is resized to a shorter side, with a cap on the longer one. Each of the conventions has its own rule for that:

one_scale   Detectron: one factor for both axes, the size rounded, bilinear with no antialiasing
floored     torchvision: the size floored, so a factor for each axis, bilinear with no antialiasing
eight_bit   Detectron2: the size rounded, a factor for each axis, and Pillow's antialiased filter on whole numbers
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from rcnn_cli.config.conventions import Resize
from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array


class Transform(NamedTuple):
    """One record for an image and all that lies on it. The arrays are [2], or [..., 2] for many images at once.

    The model works on boxes in the original pixels, and applies `scale` itself where it needs to.
    """

    original_size: Array
    size: Array  # after resizing
    scale: Array
    flipped: bool = False
    origin: tuple[int, int] = (0, 0)  # of the region in its picture; `original_size` is then that of the region

    def image(self, image: Image.Image) -> Image.Image:
        """Still at its own size. Resizing is left to whoever can do it with the least work."""
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flipped else image

    def boxes(self, boxes: Array, offset: int = 0) -> Array:
        """`boxes` [N, 4] as float32. With an `offset` of 1, they are mirrored as inclusive corners are."""
        width = self.original_size[0] - offset
        boxes = boxes - self.origin * 2
        mirrored = boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0]
        return (mirrored if self.flipped else boxes).astype(np.float32)

    def masks(self, masks: Array) -> Array:
        """`masks` [N, S, S], each of which is drawn over its own box."""
        return masks[..., ::-1].copy() if self.flipped else masks

    def keypoints(self, points: Array, flip_idx: Sequence[int], offset: int = 0) -> Array:
        """`points` [N, J, 3] as float32. In a mirror, each takes the place of its twin in `flip_idx`."""
        points = points - (*self.origin, 0)
        if self.flipped:
            points = points[:, flip_idx] * [-1, 1, 1] + [self.original_size[0] - offset, 0, 0]
        return points.astype(np.float32)


def resize_transform(original_size: Array, short_side: int | Array, max_side: int, rule: Resize) -> Transform:
    shorter = original_size.min(-1, keepdims=True)
    longer = original_size.max(-1, keepdims=True)
    wanted = np.asarray(short_side)[..., None] / shorter
    capped = max_side / longer
    if rule == "one_scale":
        scale = np.where((wanted * longer).round() > max_side, capped, wanted)
        return Transform(
            original_size, (original_size * scale).round().clip(min=1).astype(np.int64), scale.repeat(2, -1)
        )
    exact = original_size * np.minimum(wanted, capped)
    size = (exact if rule == "floored" else exact + 0.5).clip(min=1).astype(np.int64)
    return Transform(original_size, size, size / original_size)


def tile_zoom(short_side: int | Array, max_side: int, config: Config) -> Array:
    """The factor on a tile's sides. It is resized as a picture is, but shrunk no more than in training."""
    trained = np.array(config.TRAINED_SIZE or (config.TILE, config.TILE))
    in_training = np.minimum(short_side / trained[0], max_side / max(trained[1], config.TILE))
    return np.asarray(np.maximum(short_side / np.array(config.TILE), in_training))


def training_resize(original_size: Array, short_side: int | Array, config: Config) -> Transform:
    """How training resizes whole pictures, or would if it did not cut them into tiles first."""
    if not config.is_tiled:
        return resize_transform(original_size, short_side, config.TRAIN.MAX_SIZE, config.conventions.resize)
    scale = np.ones(original_size.shape) * tile_zoom(short_side, config.TRAIN.MAX_SIZE, config)[..., None]
    return Transform(original_size, (original_size * scale).round().clip(min=1).astype(np.int64), scale)


def window_size(original_size: Array, short_side: int | Array, config: Config) -> Array:
    """The size of what training sees of a picture: all of it once resized, unless a tile or `AUGMENT.CROP` is less."""
    size = training_resize(original_size, short_side, config).size
    size = np.minimum(size, np.asarray(short_side)[..., None]) if config.is_tiled else size
    return np.minimum(size, config.AUGMENT.CROP) if config.AUGMENT.CROP else size


def padded(size: Array, multiple: int) -> Array:
    rounded_up: Array = -(-size // multiple) * multiple
    return rounded_up


def padding_colour(config: Config) -> tuple[int, ...]:
    """The RGB colour that normalising turns into zeros, which is what the network takes for padding."""
    means = config.PIXEL_MEANS[0][0][:: -1 if config.PIXEL_ORDER == "BGR" else 1]
    return tuple(min(255, max(0, round(mean))) for mean in means)
