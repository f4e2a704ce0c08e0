"""Training on parts of large pictures, at their objects' own scale. The config's `TILE` asks for it.

A *region* is a box of whole pixels in a picture. Decoding a picture for each one would take far longer than the step,
so a run keeps the decoded pixels on disk, from which a region's rows can be read alone.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from rcnn_cli.data.dataset import Array, Dataset, Objects

Region = tuple[int, int, int, int]
LEAST_VISIBLE = 0.25  # a cut object with less of its box left is no longer one
AROUND_AN_OBJECT = 0.9  # the share of crops that are placed to hold an object; the others may be all background
_MOST_BYTES = 32 << 30
_ROWS = 512  # copied at a time, so that a large picture is not in memory twice


def crop_start(size: Array, room: Array, box: Array | None, rng: np.random.Generator) -> Array:
    """Draw the top left corner of a crop of `size` within `room`, such that it holds as much of `box` as it can."""
    first, last = np.zeros(2), room - size
    if box is not None:
        first, last = np.sort([box[2:] - size, box[:2]], 0).clip(first, last)
    return np.asarray(rng.uniform(first, last).round().astype(int))


def draw_region(
    dataset: Dataset, image: int, cell: Array, zoom: float, most_side: float, rng: np.random.Generator
) -> tuple[Region, float]:
    """Draw a region that fills `cell` at `zoom`, or at the lower zoom that shrinks its object to `most_side`.

    Each of the picture's classes is as likely to be its object's, or a rare one would hardly ever be seen.
    """
    objects, room, box = dataset.objects_of(image), dataset.images.sizes[image], None
    objects = objects[~objects.is_crowd]
    if len(objects) and rng.random() < AROUND_AN_OBJECT:
        row = rng.choice(np.flatnonzero(objects.labels == rng.choice(np.unique(objects.labels))))
        box = dataset.images.corners(objects.boxes_xywh[[row]], image)[0]
        zoom = min(zoom, most_side / float((box[2:] - box[:2]).max()))
    size = (cell / zoom).round().clip(1, room).astype(int)
    left, top, right, bottom = np.append(start := crop_start(size, room, box, rng), start + size).tolist()
    return (left, top, right, bottom), zoom


def inside(boxes: Array, region: Array | Region) -> tuple[Array, Array]:
    """Return `boxes` cut to `region`, and whether enough of each is left."""
    cut = boxes.clip(np.tile(region[:2], 2), np.tile(region[2:], 2))
    return cut, (cut[:, 2:] - cut[:, :2]).prod(1) > LEAST_VISIBLE * (boxes[:, 2:] - boxes[:, :2]).prod(1)


def objects_in(dataset: Dataset, image: int, region: Region | None) -> tuple[Objects, Array]:
    """Return a picture's objects and their corners in its pixels. With a `region`, only those in it, cut to it."""
    objects = dataset.objects_of(image)
    boxes = dataset.images.corners(objects.boxes_xywh, image)
    if region is None:
        return objects, boxes
    boxes, kept = inside(boxes, region)
    return objects[kept], boxes[kept]


@contextmanager
def with_decoded_copies(dataset: Dataset, folder: Path) -> Iterator[Dataset]:
    """Yield `dataset` with a place for its decoded pictures, which is removed afterwards."""
    folder.mkdir(exist_ok=True)
    try:
        yield replace(dataset, decoded_folder=folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def read_region(dataset: Dataset, image: int, region: Region, decode: Callable[[], Image.Image]) -> Image.Image:
    """Return a region's pixels. They are the same whether or not they come from a copy."""
    if dataset.decoded_folder is None:
        return decode().crop(region)
    (left, top, right, bottom), (width, height) = region, dataset.images.sizes[image].tolist()
    copy = dataset.decoded_folder / f"{dataset.images.contents[image]:016x}.rgb"
    with suppress(OSError, ValueError):
        return Image.fromarray(np.array(np.memmap(copy, mode="r", shape=(height, width, 3))[top:bottom, left:right]))
    picture = decode()
    with suppress(OSError):  # a copy that cannot be written costs only time
        _keep(picture, copy)
    return picture.crop(region)


def _keep(picture: Image.Image, copy: Path) -> None:
    """The copies take at most `_MOST_BYTES`, and leave at least as much of the disk free as they take."""
    taken = sum(entry.stat().st_size for entry in os.scandir(copy.parent)) + 3 * picture.width * picture.height
    if taken < min(_MOST_BYTES, shutil.disk_usage(copy.parent).free):
        with (partial := copy.with_suffix(f".{os.getpid()}-{id(picture)}")).open("wb") as file:
            for top in range(0, picture.height, _ROWS):
                file.write(picture.crop((0, top, picture.width, min(top + _ROWS, picture.height))).tobytes())
        partial.replace(copy)
