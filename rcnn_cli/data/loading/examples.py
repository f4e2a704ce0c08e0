"""One image made ready for a batch. This is the work that the loader's processes do."""

import os
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array, Dataset, Objects
from rcnn_cli.data.formats import proposals as stored
from rcnn_cli.data.images.decode import DecodedImage, ImageError, read_image
from rcnn_cli.data.loading.transforms import Transform, interpolate, resize_transform
from rcnn_cli.data.segmentation import MASK_SIDE, parse_mask, small_mask
from rcnn_cli.messages import RunError


class SampleSpec(NamedTuple):
    """What one place in a batch is to hold."""

    image: int
    short_side: int
    max_side: int
    flipped: bool = False
    seed: int = 0


class Example(NamedTuple):
    """Boxes are in the image's own pixels, mirrored if it is."""

    pixels: Array  # [H, W, 3] RGB
    is_resized: bool  # enlarging is left to the device, which is then sent fewer bytes
    transform: Transform
    seed: int = 0
    proposals: Array = np.zeros((0, 4), np.float32)
    boxes: Array = np.zeros((0, 4), np.float32)
    labels: Array = np.zeros(0, np.int64)
    masks: Array = np.zeros((0, 0, 0), np.uint8)
    mask_extents: Array = np.zeros((0, 4), np.float32)  # with no area for an object that has no mask


def example_of(picture: DecodedImage, sample: SampleSpec, config: Config) -> Example:
    rule, image = config.conventions.resize, picture.image
    transform = resize_transform(np.array(picture.size), sample.short_side, sample.max_side, rule)
    if sample.flipped:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if rule == "eight_bit" and (transform.scale < 1).any():
        # An axis at a time, because Pillow rounds in between and its own order depends on its version.
        for size in ((transform.size[0], image.height), (transform.size[0], transform.size[1])):
            image = image.resize(size, Image.Resampling.BILINEAR)
        return Example(np.array(image), True, transform, sample.seed)
    if transform.scale.prod() < 1 / 4:  # float32 takes four times the bytes
        return Example(
            interpolate(torch.from_numpy(np.array(image)), transform, rule).numpy(), True, transform, sample.seed
        )
    return Example(np.array(image), bool((transform.scale == 1).all()), transform, sample.seed)


def inference_example(dataset: Dataset, sample: SampleSpec, config: Config) -> Example:
    example = example_of(_decoded(dataset, sample, config, None), sample, config)
    if not config.stored_proposals:
        return example
    offset, limit = config.conventions.offset, config.TEST.PROPOSAL_LIMIT
    boxes = stored.tidy(dataset.images.proposals.row(sample.image), example.transform.original_size, offset)
    boxes = boxes[:limit] if limit > 0 else boxes
    if config.DEDUP_BOXES > 0:
        boxes = stored.distinct(boxes, np.tile(example.transform.scale, 2) * config.DEDUP_BOXES, offset)
    return example._replace(proposals=boxes)


def training_example(dataset: Dataset, sample: SampleSpec, config: Config) -> Example:
    # A large JPEG decodes faster at a fraction of its size, which an antialiased resize all but hides. Inference never
    # does so, since a file must give the detections that its array gives.
    least_side = 2 * sample.short_side if config.conventions.resize == "eight_bit" else None
    return with_truth(
        example_of(_decoded(dataset, sample, config, least_side), sample, config), dataset, sample, config
    )


def with_truth(example: Example, dataset: Dataset, sample: SampleSpec, config: Config) -> Example:
    objects = dataset.objects_of(sample.image)
    scale = np.tile(dataset.images.box_scales[sample.image], 2)
    width = example.transform.original_size[0]
    offset = config.conventions.offset

    boxes = dataset.images.corners(objects.boxes_xywh, sample.image)
    single = ~objects.is_crowd
    example = example._replace(boxes=flip_boxes(boxes[single], sample.flipped, width), labels=objects.labels[single])
    if config.stored_proposals:
        proposals = stored.tidy(dataset.images.proposals.row(sample.image), example.transform.original_size, offset)
        proposals = stored.outside_crowds(proposals, boxes[~single], config.TRAIN.CROWD_FILTER_THRESH)
        example = example._replace(proposals=flip_boxes(proposals, sample.flipped, width))
    if config.MODEL.MASK_ON:
        masks, extents = _masks(objects[single])
        example = example._replace(
            masks=masks[..., :: -1 if sample.flipped else 1],
            mask_extents=flip_boxes(extents * scale, sample.flipped, width - offset),
        )
    return example


def flip_boxes(boxes: Array, flipped: bool, width: float) -> Array:
    """As float32, and mirrored if the image is."""
    mirrored = boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0]
    return (mirrored if flipped else boxes).astype(np.float32)


def _masks(objects: Objects) -> tuple[Array, Array]:
    masks = np.zeros((len(objects), MASK_SIDE, MASK_SIDE), np.uint8)
    extents = np.zeros((len(objects), 4))
    for row in np.flatnonzero(objects.masks.lengths).tolist():
        masks[row], extents[row] = small_mask(parse_mask(objects.masks.row(row)))
    return masks, extents


def _decoded(dataset: Dataset, sample: SampleSpec, config: Config, least_side: int | None) -> DecodedImage:
    images = dataset.images
    try:
        picture = read_image(images.paths[sample.image], images.upright[sample.image], least_side, config.PIXEL_RANGE)
        if list(picture.size) != images.sizes[sample.image].tolist():
            raise ImageError("its size has changed")
    except ImageError as error:
        raise RunError(
            f"The image {os.fsdecode(images.paths[sample.image])} can no longer be read: {error}."
        ) from error
    return picture
