"""Training examples that pass through a user's own augmentation function. docs/extending.md shows one."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from hotcoco import mask as rle_ops
from PIL import Image

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array, Dataset
from rcnn_cli.data.loading.examples import Example, SampleSpec, decode_sample, example_of, with_points
from rcnn_cli.data.loading.regions import objects_in
from rcnn_cli.data.loading.transforms import Transform, resize_transform
from rcnn_cli.data.segmentation import Polygons, Rle, as_rle, parse_mask, small_masks
from rcnn_cli.messages import RunError
from rcnn_cli.model.seeding import seeded


@dataclass
class LabelledImage:
    """A training image at its own size, before it is mirrored and resized. Each object has a row in every array."""

    image: Array  # [height, width, 3], uint8 RGB
    boxes: Array  # [N, 4] as x1, y1, x2, y2
    labels: Array  # [N], from 1
    masks: Array | None  # [N, height, width] booleans, if the model has a mask head
    file_name: str  # as in the annotation file
    extras: dict[str, Array] = field(default_factory=dict)  # [N, ...] each; the model gets them as `batch.extras`
    keypoints: Array | None = None  # [N, J, 3] as x, y and visibility, if the model has a keypoint head


Augment = Callable[[LabelledImage, np.random.Generator], LabelledImage]


def own_example(augment: Augment, dataset: Dataset, sample: SampleSpec, config: Config) -> Example:
    """`augment` draws from the sample's own seed, so a resumed run sees what an unbroken one would."""
    given = _labelled_image(dataset, sample, config)
    sample = sample._replace(region=None)  # what `augment` returns is a picture in its own right
    planned = sample.transform(given.image.shape[1::-1], config)
    try:
        with seeded(sample.seed):  # torchvision's transforms, for one, take no generator
            changed = _checked(augment(given, np.random.default_rng([sample.seed, 4])), config)
    except Exception as error:  # it is not our code, and its traceback has to cross from a worker
        raise RunError(f"`augment` failed on {given.file_name}.\n{traceback.format_exc()}") from error
    image = Image.fromarray(changed.image)
    transform = _within(planned, image.size, sample, config)
    example = example_of(image, transform, config, sample.seed)._replace(
        gt_boxes=transform.boxes(changed.boxes), gt_labels=changed.labels, extras=changed.extras
    )
    if changed.keypoints is not None:
        example = with_points(example, changed.keypoints, config)
    if changed.masks is None:
        return example
    masks, extents = small_masks([_encoded(mask) for mask in changed.masks])
    extents = transform.boxes(extents, config.conventions.offset)
    return example._replace(gt_masks=transform.masks(masks), gt_extents=extents)


def _labelled_image(dataset: Dataset, sample: SampleSpec, config: Config) -> LabelledImage:
    image, pixels = sample.image, np.array(decode_sample(dataset, sample, config).image)
    size, origin = dataset.images.sizes[image].tolist(), sample.region[:2] if sample.region else (0, 0)
    objects, boxes = objects_in(dataset, image, sample.region)
    objects, boxes = objects[~objects.is_crowd], (boxes[~objects.is_crowd] - origin * 2).astype(np.float32)
    masks = points = None
    if config.MODEL.KEYPOINTS_ON:
        points = objects.keypoints * [*dataset.images.box_scales[image], 1] - (*origin, 0)
    if config.MODEL.MASK_ON:
        masks = np.zeros((len(objects), *pixels.shape[:2]), bool)
        image_size = dataset.images.mask_sizes[image].tolist()
        for row in np.flatnonzero(objects.masks.lengths).tolist():
            drawn = Image.fromarray(rle_ops.decode(as_rle(parse_mask(objects.masks.row(row)), *image_size)))
            masks[row] = drawn.resize(size, Image.Resampling.NEAREST).crop(sample.region)
    return LabelledImage(pixels, boxes, objects.labels.copy(), masks, dataset.images.names[image], keypoints=points)


def _checked(changed: LabelledImage, config: Config) -> LabelledImage:
    """Refuse what does not fit together. Cut the boxes to the image, and drop the objects that have left it."""
    if not isinstance(changed, LabelledImage):
        raise TypeError(f"It must return the sample, not {type(changed).__name__}.")
    image, boxes = np.asarray(changed.image), np.asarray(changed.boxes, np.float32)
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise ValueError(f"`image` must be uint8 [height, width, 3], not {image.dtype} {list(image.shape)}.")
    boxes = boxes if boxes.size else boxes.reshape(0, 4)
    if boxes.shape[1:] != (4,) or not (np.isfinite(boxes).all() and (boxes[:, 2:] >= boxes[:, :2]).all()):
        raise ValueError("`boxes` must be [N, 4] and finite, with x1 <= x2 and y1 <= y2.")
    labels = np.asarray(changed.labels)
    if labels.shape != (len(boxes),) or not np.isin(labels, np.arange(1, config.MODEL.NUM_CLASSES)).all():
        raise ValueError(f"`labels` needs a whole number from 1 to {config.MODEL.NUM_CLASSES - 1} for each box.")
    masks = np.asarray(changed.masks, bool) if config.MODEL.MASK_ON else None
    if masks is not None and len(boxes) and masks.shape != (len(boxes), *image.shape[:2]):
        raise ValueError(f"`masks` must be {[len(boxes), *image.shape[:2]]}, as the image is, not {list(masks.shape)}.")
    points = np.asarray(changed.keypoints, float) if config.MODEL.KEYPOINTS_ON else None
    shape = len(boxes), config.KRCNN.NUM_KEYPOINTS, 3
    if points is not None and len(boxes) and (points.shape != shape or not np.isfinite(points).all()):
        raise ValueError(f"`keypoints` must be {list(shape)} and finite, not {list(points.shape)}.")
    extras = {name: np.asarray(rows) for name, rows in changed.extras.items()}
    if unfit := [
        name for name, rows in extras.items() if rows.shape[:1] != (len(boxes),) or rows.dtype.kind not in "biuf"
    ]:
        raise ValueError(f"extras[{unfit[0]!r}] needs a row of numbers for each box.")

    boxes = boxes.clip(0, np.tile(image.shape[1::-1], 2))
    kept = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1))
    extras = {name: rows[kept].astype("f") if rows.dtype.kind == "f" else rows[kept] for name, rows in extras.items()}
    masks = None if masks is None else masks[kept]
    points = None if points is None else points[kept].reshape(len(kept), *shape[1:])
    return LabelledImage(image, boxes[kept], labels[kept].astype(np.int64), masks, changed.file_name, extras, points)


def _within(planned: Transform, size: tuple[int, int], sample: SampleSpec, config: Config) -> Transform:
    """The batch's canvas was chosen for the image as it was, so one of another shape is fitted into the same room."""
    transform = sample.transform(size, config)
    if (transform.size <= planned.size).all():
        return transform
    longer = max(1, int(max(size) * (planned.size / size).min()))
    fitted = resize_transform(np.array(size), longer, longer, config.conventions.resize)
    return fitted._replace(size=np.minimum(fitted.size, planned.size), flipped=sample.flipped)


def _encoded(mask: Array) -> Polygons | Rle:
    """As an annotation would have it."""
    encoded: Any = rle_ops.encode(np.asfortranarray(mask, np.uint8))
    return Rle(mask.shape, encoded["counts"].decode()) if mask.any() else []
