"""One image's detections in the forms that files and users want: masks in pixels, run lengths and COCO's results."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import TEXT, Array
from rcnn_cli.data.formats.coco_results import Results
from rcnn_cli.data.segmentation import Rle, as_rle
from rcnn_cli.ops.masks import paste_mask
from rcnn_cli.runtime.process_state import default_modes
from rcnn_cli.structures import ImageDetections


class Patch(NamedTuple):
    """The part of an image that a mask may cover. Work on it does not grow with the image."""

    left: int
    top: int
    pixels: Array  # booleans

    @property
    def box(self) -> list[int]:
        return [self.left, self.top, self.left + self.pixels.shape[1], self.top + self.pixels.shape[0]]

    def run_lengths(self, width: int, height: int) -> str:
        """The mask in an image of that size, as COCO's compressed counts, which go down each column in turn."""
        columns, rows = np.nonzero(np.diff(self.pixels.T, axis=1, prepend=False, append=False))
        changes, times = np.unique((columns + self.left) * height + rows + self.top, return_counts=True)
        changes = changes[(times == 1) & (changes < width * height)]  # a run may go on from one column to the next
        counts = np.diff(changes, prepend=0, append=width * height).tolist()
        return str(as_rle(Rle((height, width), counts), width, height)["counts"].decode())


def mask_patches(found: ImageDetections, width: int, height: int, config: Config) -> Iterator[Patch]:
    """Each mask in an image of `width` by `height`. Empty with no mask head."""
    for mask, box in zip(found.extras.get("masks", ()), found.boxes):
        with default_modes():
            left, top, patch = paste_mask(torch.tensor(mask), torch.tensor(box), width, height, config.conventions)
        yield Patch(left, top, patch.numpy() > config.MRCNN.THRESH_BINARIZE)


def as_results(found: ImageDetections, image: int, size: Array, box_scale: Array, config: Config) -> Results:
    """In the annotation file's coordinates, which are those of the image, of `size`, divided by `box_scale`."""
    count = len(found.scores)
    boxes = found.boxes / np.tile(box_scale, 2)
    masks = np.zeros(count, TEXT)
    if "masks" in found.extras:
        width, height = (size / box_scale).round().astype(int).tolist()
        patches = mask_patches(found._replace(boxes=boxes.astype(np.float32)), width, height, config)
        masks[:] = [patch.run_lengths(width, height) for patch in patches]
    sides = boxes[:, 2:] - boxes[:, :2]
    points = found.extras["keypoints"] if config.MODEL.KEYPOINTS_ON else np.zeros((count, 0, 3))
    return Results(
        images=np.full(count, image),
        labels=found.labels,
        boxes_xywh=np.concatenate([boxes[:, :2], sides], 1),
        scores=found.scores.astype(float),
        areas=sides.prod(1),
        masks=masks,
        keypoints=points / [*box_scale, 1],
    )
