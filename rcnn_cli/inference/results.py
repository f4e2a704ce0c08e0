"""One image's detections in the forms that files and users want: whole masks, run lengths and COCO's results."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from hotcoco import mask as rle_ops

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import TEXT, Array
from rcnn_cli.data.formats.coco_results import Results
from rcnn_cli.ops.masks import paste_mask
from rcnn_cli.runtime.process_state import default_modes
from rcnn_cli.structures import ImageDetections


def whole_masks(found: ImageDetections, width: int, height: int, config: Config) -> Iterator[Array]:
    """Each mask as booleans [height, width], stored column by column as run lengths are. Empty with no mask head."""
    for mask, box in zip(found.extras.get("masks", ()), found.boxes):
        with default_modes():
            left, top, patch = paste_mask(torch.tensor(mask), torch.tensor(box), width, height, config.conventions)
        whole = np.zeros((height, width), bool, order="F")
        rows, columns = patch.shape
        whole[top : top + rows, left : left + columns] = patch.numpy() > config.MRCNN.THRESH_BINARIZE
        yield whole


def as_results(found: ImageDetections, image: int, size: Array, box_scale: Array, config: Config) -> Results:
    """In the annotation file's coordinates, which are those of the image, of `size`, divided by `box_scale`."""
    count = len(found.scores)
    boxes = found.boxes / np.tile(box_scale, 2)
    masks = np.zeros(count, TEXT)
    if "masks" in found.extras:
        width, height = (size / box_scale).round().astype(int).tolist()
        pasted = whole_masks(found._replace(boxes=boxes.astype(np.float32)), width, height, config)
        encoded: list[Any] = [rle_ops.encode(mask.view(np.uint8)) for mask in pasted]
        masks[:] = [rle["counts"].decode() for rle in encoded]
    sides = boxes[:, 2:] - boxes[:, :2]
    return Results(
        images=np.full(count, image),
        labels=found.labels,
        boxes_xywh=np.concatenate([boxes[:, :2], sides], 1),
        scores=found.scores.astype(float),
        areas=sides.prod(1),
        masks=masks,
    )
