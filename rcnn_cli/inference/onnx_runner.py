"""Running an exported file in ONNX Runtime, so that what is scored is what ships."""

from collections.abc import Iterable, Iterator
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array
from rcnn_cli.data.loading.transforms import padding_colour
from rcnn_cli.inference.tiles import placed, reframed
from rcnn_cli.messages import InputError, counted, first_line, log
from rcnn_cli.runtime.device import Hardware
from rcnn_cli.structures import ImageDetections


class InputShape(NamedTuple):
    """What a graph of fixed shapes takes: so many pictures, of one width and height."""

    batch: int
    size: tuple[int, int]

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.size[1], self.size[0], 3


def output_names(config: Config) -> list[str]:
    return ["boxes", "scores", "labels", *["masks"] * config.MODEL.MASK_ON, *["keypoints"] * config.MODEL.KEYPOINTS_ON]


class OnnxRunner:
    def __init__(self, graph: bytes, config: Config) -> None:
        """`graph` is the file's content. Given as bytes, it can draw on no other file."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        try:
            self.session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors have no other class in common
            raise InputError(f"ONNX Runtime cannot load the model: {first_line(error)}") from error
        shape = self.session.get_inputs()[0].shape
        self.config, self.frame = config, InputShape(shape[0], (shape[2], shape[1])) if len(shape) == 4 else None
        self.batch_size = self.frame.batch if self.frame else 1
        self._has_told_of_fitting = False

    def __call__(self, pictures: Iterable[Image.Image]) -> Iterator[ImageDetections]:
        """The detections of each of `pictures`, in their order."""
        for some in batched(pictures, self.batch_size):
            fitted, factors = zip(*map(self.fitted, some))
            for picture, factor, outputs in zip(some, factors, zip(*self.run(self.feed(fitted)))):
                boxes, scores, labels, *further = outputs
                extras = dict(zip(output_names(self.config)[3:], further))
                found = placed(ImageDetections(boxes, scores, labels, scores.max(initial=0), extras), (0, 0), factor)
                yield _within(found.select((scores > 0) & np.isfinite(boxes).all(1)), picture.size)

    def feed(self, pictures: Iterable[Image.Image]) -> Array:
        """The graph's `image` for `pictures` that fit it. A short batch is filled up with repeats."""
        pixels = np.stack([np.asarray(picture) for picture in pictures])
        if levels := self.config.PIXEL_RANGE:  # the graph scales these back
            pixels = np.linspace(levels[0], levels[1], 256, dtype=np.float32)[pixels]
        return np.resize(pixels, self.frame.shape) if self.frame else pixels[0]

    def run(self, image: Array) -> list[Array]:
        """The graph's outputs, each with a row for every picture."""
        return [each if self.frame else each[None] for each in self.session.run(None, {"image": image})]

    def fitted(self, picture: Image.Image) -> tuple[Image.Image, float]:
        """Return `picture` in the top left of what the graph takes, and the factor that undoes its resizing."""
        tile = self.config.TILE if self.config.is_tiled else 0
        if self.frame is None and max(picture.size) >= tile:
            return picture, 1
        size = self.frame.size if self.frame else (tile, tile)
        factor = max(picture.width / size[0], picture.height / size[1], 1 if tile else 0)  # a tile is never enlarged
        inner = picture.resize([max(1, round(side / factor)) for side in picture.size], Image.Resampling.BILINEAR)
        if not tile and picture.size != size and not self._has_told_of_fitting:
            self._has_told_of_fitting = True
            log.info(f"The ONNX file takes pictures of {size[0]}x{size[1]}. Others are resized to fit, and padded.")
        whole = Image.new("RGB", size, padding_colour(self.config))
        whole.paste(inner)
        return whole, factor


def _within(found: ImageDetections, size: tuple[int, int]) -> ImageDetections:
    """Cut off whatever reaches into the padding around a picture of `size`."""
    found, limits = found.select((found.boxes[:, :2] <= size).all(1)), np.array(size * 2, np.float32)
    boxes, extras, is_cut = found.boxes.clip(max=limits), found.extras, (found.boxes > limits).any(1)
    if "masks" in extras:
        extras["masks"][is_cut] = reframed(extras["masks"][is_cut], found.boxes[is_cut], boxes[is_cut])
    if "keypoints" in extras:
        extras["keypoints"][..., :2] = extras["keypoints"][..., :2].clip(max=size)
    return found._replace(boxes=boxes)


def start_onnx(graph: bytes, config: Config, hardware: Hardware) -> OnnxRunner:
    if hardware.device not in ("auto", "cpu") or hardware.precision != "auto":
        raise InputError("An ONNX file is run on the CPU, in the precision that it was exported with.")
    log.info(f"Device: cpu ({counted(torch.get_num_threads(), 'thread')}), through ONNX Runtime.")
    return OnnxRunner(graph, config)
