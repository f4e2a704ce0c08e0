"""Grouping images into batches for inference. Evaluation and prediction both do it here.

Padding changes what the network sees near the border, so only images with the very same canvas share a batch. An
image's detections then do not depend on its batch-mates.
"""

import sys
from collections.abc import Iterable, Iterator

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array
from rcnn_cli.data.loading.transforms import padded

Canvas = tuple[int, int]


def batches_by_canvas[T](
    images: Iterable[tuple[T, Array]], config: Config, most_pixels: int, most_waiting: int = sys.maxsize
) -> Iterator[tuple[Canvas, list[T]]]:
    """Batches of `images`, each of which comes with its width and height after resizing.

    A batch leaves as soon as it is full. When over `most_waiting` images wait, the fullest leaves as it is.
    """
    most_images = 16 if config.FPN.FPN_ON else 2  # without a pyramid, one image's pooled RoIs are 200 million numbers
    groups: dict[Canvas, list[T]] = {}
    waiting = 0
    for image, size in images:
        width, height = padded(size, config.pad_multiple).tolist()
        groups.setdefault((width, height), []).append(image)
        waiting += 1
        is_full = len(groups[width, height]) >= min(most_images, most_pixels // (width * height))
        if is_full or waiting > most_waiting:
            canvas = (width, height) if is_full else max(groups, key=lambda each: len(groups[each]))
            waiting -= len(groups[canvas])
            yield canvas, groups.pop(canvas)
    yield from groups.items()
