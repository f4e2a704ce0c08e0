"""One image made ready for a batch. This is the work that the loader's processes do."""

import os
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array, Dataset, Objects
from rcnn_cli.data.formats import proposals as stored
from rcnn_cli.data.images.decode import Picture, PictureError, read_picture
from rcnn_cli.data.loading.transforms import Fit, fit, interpolate
from rcnn_cli.data.segmentation import MASK_SIDE, parse_mask, small_mask
from rcnn_cli.messages import RunError


class Slot(NamedTuple):
    """What one place in a batch is to hold."""

    image: int
    short_side: int
    max_side: int
    flipped: bool = False
    seed: int = 0


class Example(NamedTuple):
    """Boxes are in the picture's own pixels, mirrored if it is."""

    pixels: Array  # [H, W, 3] RGB
    is_resized: bool  # enlarging is left to the device, which is then sent fewer bytes
    fit: Fit
    seed: int = 0
    proposals: Array = np.zeros((0, 4), np.float32)
    boxes: Array = np.zeros((0, 4), np.float32)
    labels: Array = np.zeros(0, np.int64)
    masks: Array = np.zeros((0, 0, 0), np.uint8)
    mask_extents: Array = np.zeros((0, 4), np.float32)  # with no area for an object that has no mask


def example_of(picture: Picture, slot: Slot, config: Config) -> Example:
    rule, image = config.conventions.resize, picture.image
    to = fit(np.array(picture.size), slot.short_side, slot.max_side, rule)
    if slot.flipped:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if rule == "eight_bit" and (to.scale < 1).any():
        # An axis at a time, because Pillow rounds in between and its own order depends on its version.
        for size in ((to.size[0], image.height), (to.size[0], to.size[1])):
            image = image.resize(size, Image.Resampling.BILINEAR)
        return Example(np.array(image), True, to, slot.seed)
    if to.scale.prod() < 1 / 4:  # float32 takes four times the bytes
        return Example(interpolate(torch.from_numpy(np.array(image)), to, rule).numpy(), True, to, slot.seed)
    return Example(np.array(image), bool((to.scale == 1).all()), to, slot.seed)


def inference_example(dataset: Dataset, slot: Slot, config: Config) -> Example:
    example = example_of(_picture(dataset, slot, config, None), slot, config)
    if not config.stored_proposals:
        return example
    offset, limit = config.conventions.offset, config.TEST.PROPOSAL_LIMIT
    boxes = stored.tidy(dataset.images.proposals.row(slot.image), example.fit.own_size, offset)
    boxes = boxes[:limit] if limit > 0 else boxes
    if config.DEDUP_BOXES > 0:
        boxes = stored.distinct(boxes, np.tile(example.fit.scale, 2) * config.DEDUP_BOXES, offset)
    return example._replace(proposals=boxes)


def training_example(dataset: Dataset, slot: Slot, config: Config) -> Example:
    # A large JPEG decodes faster at a fraction of its size, which an antialiased resize all but hides. Inference never
    # does so, since a file must give the detections that its array gives.
    least_side = 2 * slot.short_side if config.conventions.resize == "eight_bit" else None
    return with_truth(example_of(_picture(dataset, slot, config, least_side), slot, config), dataset, slot, config)


def with_truth(example: Example, dataset: Dataset, slot: Slot, config: Config) -> Example:
    objects = dataset.objects_of(slot.image)
    scale = np.tile(dataset.images.box_scales[slot.image], 2)
    width = example.fit.own_size[0]
    offset = config.conventions.offset

    boxes = dataset.images.corners(objects.boxes_xywh, slot.image)
    single = ~objects.is_crowd
    example = example._replace(boxes=placed(boxes[single], slot.flipped, width), labels=objects.labels[single])
    if config.stored_proposals:
        proposals = stored.tidy(dataset.images.proposals.row(slot.image), example.fit.own_size, offset)
        proposals = stored.outside_crowds(proposals, boxes[~single], config.TRAIN.CROWD_FILTER_THRESH)
        example = example._replace(proposals=placed(proposals, slot.flipped, width))
    if config.MODEL.MASK_ON:
        masks, extents = _masks(objects[single])
        example = example._replace(
            masks=masks[..., :: -1 if slot.flipped else 1],
            mask_extents=placed(extents * scale, slot.flipped, width - offset),
        )
    return example


def placed(boxes: Array, flipped: bool, width: float) -> Array:
    """As float32, and mirrored if the picture is."""
    mirrored = boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0]
    return (mirrored if flipped else boxes).astype(np.float32)


def _masks(objects: Objects) -> tuple[Array, Array]:
    masks = np.zeros((len(objects), MASK_SIDE, MASK_SIDE), np.uint8)
    extents = np.zeros((len(objects), 4))
    for row in np.flatnonzero(objects.masks.lengths).tolist():
        masks[row], extents[row] = small_mask(parse_mask(objects.masks.row(row)))
    return masks, extents


def _picture(dataset: Dataset, slot: Slot, config: Config, least_side: int | None) -> Picture:
    images = dataset.images
    try:
        picture = read_picture(images.paths[slot.image], images.upright[slot.image], least_side, config.PIXEL_RANGE)
        if list(picture.size) != images.sizes[slot.image].tolist():
            raise PictureError("its size has changed")
    except PictureError as error:
        raise RunError(f"The image {os.fsdecode(images.paths[slot.image])} can no longer be read: {error}.") from error
    return picture
