"""One image made ready for a batch. This is the work that the loader's processes do."""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array, Dataset
from rcnn_cli.data.formats import proposals as stored
from rcnn_cli.data.images.decode import DecodedImage, ImageError, read_image
from rcnn_cli.data.loading.bilinear import interpolate
from rcnn_cli.data.loading.regions import Region, objects_in, read_region
from rcnn_cli.data.loading.transforms import Transform, resize_transform
from rcnn_cli.data.segmentation import parse_mask, small_masks
from rcnn_cli.messages import RunError


class SampleSpec(NamedTuple):
    """What one place in a batch is to hold."""

    image: int  # a row of the data set's `Images`
    short_side: int
    max_side: int
    flipped: bool = False
    seed: int = 0
    region: Region | None = None  # the part of the picture that is taken, if not all

    def transform(self, size: tuple[int, int], config: Config) -> Transform:
        """What is to be done to an image, or its region, of this width and height."""
        resize = resize_transform(np.array(size), self.short_side, self.max_side, config.conventions.resize)
        return resize._replace(flipped=self.flipped, origin=self.region[:2] if self.region else (0, 0))


class Example(NamedTuple):
    """An image and its objects after `transform`. Each field that starts with `gt_` becomes that of a `Batch`."""

    pixels: Array  # [H, W, 3] RGB
    is_resized: bool  # enlarging is left to the device, which is then sent fewer bytes
    transform: Transform
    seed: int = 0
    proposals: Array = np.zeros((0, 4), np.float32)
    gt_boxes: Array = np.zeros((0, 4), np.float32)
    gt_labels: Array = np.zeros(0, np.int64)
    gt_masks: Array = np.zeros((0, 0, 0), np.uint8)
    gt_extents: Array = np.zeros((0, 4), np.float32)  # with no area for an object that has no mask
    gt_keypoints: Array = np.zeros((0, 0, 3), np.float32)
    extras: dict[str, Array] = {}  # noqa: RUF012  further targets, with a row for each object


ROW_FIELDS = [name for name in Example._fields if name.startswith(("gt_", "proposals"))]  # a row for each box
Load = Callable[[Dataset, SampleSpec, Config], Example]


def example_of(image: Image.Image, transform: Transform, config: Config, seed: int = 0) -> Example:
    """With no objects yet. A large image is shrunk here, and a small one is left for the device to enlarge."""
    rule, image = config.conventions.resize, transform.image(image)
    width, height = transform.size
    if rule == "eight_bit" and (transform.scale < 1).any():
        # An axis at a time, because Pillow rounds in between and its own order depends on its version.
        for size in ((width, image.height), (width, height)):
            image = image.resize(size, Image.Resampling.BILINEAR)
        return Example(np.array(image), True, transform, seed)
    if transform.scale.prod() < 1 / 4:  # float32 takes four times the bytes
        return Example(interpolate(torch.from_numpy(np.array(image)), transform, rule).numpy(), True, transform, seed)
    return Example(np.array(image), bool((transform.scale == 1).all()), transform, seed)


def unlabelled_example(image: Image.Image, config: Config) -> Example:
    """For detecting in an image that belongs to no data set."""
    sample = SampleSpec(0, config.TEST.SCALE, config.TEST.MAX_SIZE)
    return example_of(image, sample.transform(image.size, config), config)


def inference_example(dataset: Dataset, sample: SampleSpec, config: Config) -> Example:
    decoded = decode(dataset, sample.image, config)
    transform = sample.transform(decoded.size, config)
    example = example_of(decoded.image, transform, config)
    return (
        example._replace(proposals=inference_proposals(dataset, sample.image, config))
        if config.stored_proposals
        else example
    )


def inference_proposals(dataset: Dataset, image: int, config: Config) -> Array:
    """The stored proposals that a Fast R-CNN is given for an image."""
    test, offset, size = config.TEST, config.conventions.offset, dataset.images.sizes[image]
    boxes = stored.tidy(dataset.images.proposals.row(image), size, offset)
    boxes = boxes[: test.PROPOSAL_LIMIT] if test.PROPOSAL_LIMIT > 0 else boxes
    scale = resize_transform(size, test.SCALE, test.MAX_SIZE, config.conventions.resize).scale
    return stored.distinct(boxes, np.tile(scale, 2) * config.DEDUP_BOXES, offset) if config.DEDUP_BOXES > 0 else boxes


def training_example(dataset: Dataset, sample: SampleSpec, config: Config) -> Example:
    # A large JPEG decodes faster at a fraction of its size, which an antialiased resize all but hides. Inference never
    # does so, since a file must give the detections that its array gives.
    least_side = 2 * sample.short_side if config.conventions.resize == "eight_bit" else None
    decoded = decode_sample(dataset, sample, config, least_side)
    example = example_of(decoded.image, sample.transform(decoded.size, config), config, sample.seed)
    return with_objects(example, dataset, sample, config)


def with_objects(example: Example, dataset: Dataset, sample: SampleSpec, config: Config) -> Example:
    """`example` with the ground truth of that `sample` of the data set, after the same transform. Crowds aside."""
    image, transform, offset = sample.image, example.transform, config.conventions.offset
    objects, boxes = objects_in(dataset, image, sample.region)
    single = ~objects.is_crowd
    example = example._replace(gt_boxes=transform.boxes(boxes[single]), gt_labels=objects.labels[single])
    if config.stored_proposals:
        proposals = stored.tidy(dataset.images.proposals.row(image), transform.original_size, offset)
        proposals = stored.outside_crowds(proposals, boxes[~single], config.TRAIN.CROWD_FILTER_THRESH)
        example = example._replace(proposals=transform.boxes(proposals))
    if config.MODEL.MASK_ON:
        masks, extents = small_masks([parse_mask(objects.masks.row(row)) for row in np.flatnonzero(single).tolist()])
        extents = extents * np.tile(dataset.images.box_scales[image], 2)
        example = example._replace(gt_masks=transform.masks(masks), gt_extents=transform.boxes(extents, offset))
    if config.MODEL.KEYPOINTS_ON:
        example = with_points(example, objects.keypoints[single] * [*dataset.images.box_scales[image], 1], config)
    return example


def with_points(example: Example, points: Array, config: Config) -> Example:
    """`example` with the keypoints [N, J, 3] of its objects, as they were labelled."""
    conventions = config.conventions
    points = (np.trunc(points) if conventions.keypoints.whole else points) + np.r_[[conventions.keypoints.shift] * 2, 0]
    return example._replace(gt_keypoints=example.transform.keypoints(points, config.KRCNN.FLIP_IDX, conventions.offset))


def decode_sample(dataset: Dataset, sample: SampleSpec, config: Config, least_side: int | None = None) -> DecodedImage:
    if sample.region is None:
        return decode(dataset, sample.image, config, least_side)
    pixels = read_region(dataset, sample.image, sample.region, lambda: decode(dataset, sample.image, config).image)
    return DecodedImage(pixels, pixels.size, orientation=1)


def decode(dataset: Dataset, image: int, config: Config, least_side: int | None = None) -> DecodedImage:
    """An image that passed the checks. If it fails now, that is a fault of the run and not of its input."""
    images = dataset.images
    try:
        decoded = read_image(images.paths[image], images.upright[image], least_side, config.PIXEL_RANGE)
        if list(decoded.size) != images.sizes[image].tolist():
            raise ImageError("its size has changed")
    except ImageError as error:
        raise RunError(f"The image {os.fsdecode(images.paths[image])} can no longer be read: {error}.") from error
    return decoded
