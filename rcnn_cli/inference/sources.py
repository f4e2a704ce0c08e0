"""What `predict` takes for an image: a path, a PIL image, an array or a tensor."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from rcnn_cli.data.dataset import Array
from rcnn_cli.data.images.arrays import from_array
from rcnn_cli.data.images.bit_depth import PixelRange
from rcnn_cli.data.images.decode import DecodedImage, ImageError, as_decoded, decoding, read_image
from rcnn_cli.files.paths import expand_home
from rcnn_cli.inference.inputs import find_image_files
from rcnn_cli.inference.video import Video, is_video
from rcnn_cli.messages import InputError

Source = str | os.PathLike[str] | Image.Image | Array | Tensor | DecodedImage


def each_source(given: Source | Iterable[Source], pixel_range: PixelRange) -> Iterator[Source]:
    """One image at a time. A folder stands for its images, a video for its frames, and a 4-D array for a batch."""
    is_one = isinstance(given, str | DecodedImage | np.ndarray | Tensor) or not isinstance(given, Iterable)
    sources: Any = [given] if is_one else given
    for source in sources:
        if isinstance(source, np.ndarray | Tensor) and source.ndim == 4:
            yield from source
        elif isinstance(source, str) and not source:
            raise InputError("An empty string names no image.")
        elif (path := path_of(source)) and os.path.isdir(path):  # noqa: PTH112 (`Path.is_dir` can raise)
            yield from find_image_files([path])
        elif path and is_video(path):
            yield from (frame.image for frame in Video(path, pixel_range).frames())
        else:
            yield source


def path_of(source: Source) -> Path | None:
    return expand_home(os.fspath(source)) if isinstance(source, str | os.PathLike) else None


def name_of(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "a picture"


def decoded(source: Source, pixel_range: PixelRange, least_side: int | None = None) -> DecodedImage:
    with _reading(source):
        if isinstance(source, str | os.PathLike):
            return read_image(expand_home(os.fspath(source)), least_side=least_side, pixel_range=pixel_range)
        if isinstance(source, Image.Image):
            return as_decoded(source, pixel_range=pixel_range)
        return source if isinstance(source, DecodedImage) else from_array(source, pixel_range)


def copied(source: Source) -> Source | InputError:
    """A camera's loop may refill one array, and a `with` block close its image, before a thread gets there."""
    try:
        with _reading(source):
            if isinstance(source, Tensor):
                return source.detach().clone()
            return source.copy() if isinstance(source, np.ndarray | Image.Image) else source
    except InputError as error:
        return error


@contextmanager
def _reading(source: Source) -> Iterator[None]:
    try:
        with decoding():
            yield
    except ImageError as error:
        raise InputError(f"Cannot read {name_of(source)}: {error}.") from error
