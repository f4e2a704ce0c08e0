"""Detecting in one picture at a time, where that takes its tiles, several views, or an exported graph."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import starmap

import numpy as np
import torch
from PIL import Image

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array
from rcnn_cli.data.loading.collate import collate
from rcnn_cli.data.loading.examples import SampleSpec, example_of
from rcnn_cli.data.loading.transforms import tile_zoom
from rcnn_cli.inference.batching import batches_by_canvas
from rcnn_cli.inference.onnx_runner import OnnxRunner
from rcnn_cli.inference.runner import TOO_LARGE, InferenceRunner
from rcnn_cli.inference.tiles import merged, placed, tiles_of
from rcnn_cli.inference.views import TtaDetector, View, uses_views
from rcnn_cli.model.faster_rcnn import FasterRcnn
from rcnn_cli.progress import Progress
from rcnn_cli.runtime.async_copy import AsyncCopy
from rcnn_cli.runtime.out_of_memory import advising_on_oom
from rcnn_cli.structures import ImageDetections

Runner = InferenceRunner | OnnxRunner
NO_PROPOSALS = np.zeros((0, 4), np.float32)
_MANY_TILES = 32  # with fewer, the count of pictures shows enough progress
_FAR_LARGER = 2  # times the side of the pictures that the model learnt from


def uses_tiles_or_tta(config: Config) -> bool:
    return config.is_tiled or uses_views(config)


def shrinking_warning(name: str, size: Array, config: Config) -> str | None:
    """Return what to say of a picture that is far larger than those of training, and is resized whole."""
    shorter, longer = config.TRAINED_SIZE or (config.TEST.SCALE, config.TEST.MAX_SIZE)  # others' weights have none
    if config.is_tiled or size.prod() <= _FAR_LARGER**2 * shorter * longer:
        return None
    return (
        f"{name} is {size[0]}x{size[1]} pixels, and the model learnt from about {longer}x{shorter}. It is shrunk to "
        f"fit, which suits a sharper picture of the same kind of scene. If it shows a wider one, its objects are now "
        f"too small to find: give --tile {longer} (TILE {longer})."
    )


def detect_each_image(runner: Runner, pictures: Iterable[tuple[Image.Image, Array]]) -> Iterator[ImageDetections]:
    """Each comes with its stored proposals. One that is cut into tiles can take a gigabyte, so none is taken ahead."""
    if isinstance(runner, OnnxRunner) and not runner.config.is_tiled:
        return runner(picture for picture, _ in pictures)
    return starmap(partial(detect_one_image, runner), pictures)


def detect_one_image(runner: Runner, picture: Image.Image, proposals: Array = NO_PROPOSALS) -> ImageDetections:
    config = runner.config
    usual = View(config.TEST.SCALE, config.TEST.MAX_SIZE)
    if not config.is_tiled:
        return next(_detect_each(runner, [picture], usual, proposals))
    tiles = tiles_of(*picture.size, config.TILE)
    sides = np.minimum(picture.size, config.TILE) * tile_zoom(usual.short_side, usual.max_side, config)
    view = View(max(1, round(sides.min())), round(sides.max()) + 1)
    by_tile: list[ImageDetections] = []
    with Progress("detecting", len(tiles), "tile") if len(tiles) > _MANY_TILES else nullcontext() as progress:
        for found in _detect_each(runner, (picture.crop(tile.box.tolist()) for tile in tiles), view):
            by_tile.append(placed(found, tiles[len(by_tile)].box[:2].tolist()))
            if progress:
                progress.advance()
    if len(tiles) == 1:
        return by_tile[0]
    factor = max(1, int(max(min(picture.size) / usual.short_side, max(picture.size) / usual.max_side) / 2))
    of_whole = placed(next(_detect_each(runner, [picture.reduce(factor)], usual)), (0, 0), factor)
    of_whole = of_whole._replace(boxes=np.minimum(of_whole.boxes, np.array(picture.size * 2, np.float32)))
    return merged(tiles, by_tile, of_whole, config)


def _detect_each(
    runner: Runner, images: Iterable[Image.Image], view: View, proposals: Array = NO_PROPOSALS
) -> Iterator[ImageDetections]:
    """The detections of `images`, which are all of one size, in their order."""
    if isinstance(runner, OnnxRunner):
        yield from runner(images)
        return
    config, model = runner.config, runner.model
    if uses_views(config) and isinstance(model, FasterRcnn):
        for image in images:
            with runner.runtime.active(), torch.no_grad(), advising_on_oom(TOO_LARGE):
                found = AsyncCopy(TtaDetector(model, runner.to_device, image, proposals, view).detect())
            yield from found.read().by_image()
        return
    sample = SampleSpec(0, view.short_side, view.max_side)
    examples = (example_of(image, sample.transform(image.size, config), config) for image in images)
    sized = ((example, example.transform.size) for example in examples)
    for some in runner(
        collate(some, canvas) for canvas, some in batches_by_canvas(sized, config, runner.runtime.pixels_at_once)
    ):
        yield from some
