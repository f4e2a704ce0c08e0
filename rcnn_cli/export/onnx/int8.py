"""Quantising a graph to 8 bits, with each activation's range measured on training pictures.

Only the layers that do the bulk of the arithmetic are quantised. Those that predict scores and deltas cost little,
and their rounding would show directly in the boxes.
"""

import logging
import re
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from PIL import Image

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array, Dataset
from rcnn_cli.data.loading.examples import decode
from rcnn_cli.inference.onnx_runner import OnnxRunner
from rcnn_cli.inference.tiles import tiles_of
from rcnn_cli.messages import counted, log

_PICTURES = 32
_HEAVY_LAYER = re.compile(r"\.(body|fpn|conv|convs|trunk|class_tower|box_tower)\b")
_FIRST_STAGE = re.compile(r"\.body\.(stem|res2)\b")  # its channels differ so in range that it makes half the error


class _Feeds(CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, runner: OnnxRunner, pictures: Iterator[Image.Image]) -> None:
        fitted = (runner.fitted(picture)[0] for picture in pictures)
        self.feeds = ({"image": runner.feed(some)} for some in batched(fitted, runner.batch_size))

    def get_next(self) -> dict[str, Array] | None:
        return next(self.feeds, None)


def quantised(graph: onnx.ModelProto, config: Config, train: Dataset) -> onnx.ModelProto:
    log.info(f"Calibrating on {counted(min(_PICTURES, len(train.images)), 'training image')}.")
    feeds = _Feeds(OnnxRunner(graph.SerializeToString(), config), _sample(train, config))
    _mark_constants(graph.graph)
    logging.disable(logging.WARNING)  # it advises through the root logger, on steps that this graph has had
    try:
        # It also measures tensors that it then leaves alone, some of which are infinite.
        with TemporaryDirectory() as folder, np.errstate(invalid="ignore"):
            quantize_static(
                graph,
                path := Path(folder, "int8.onnx"),
                feeds,
                op_types_to_quantize=["Conv", "MatMul", "Gemm", "Relu", "MaxPool", "Add"],
                nodes_to_quantize=_heavy_nodes(graph.graph),
                activation_type=QuantType.QUInt8,
                per_channel=True,
                reduce_range=True,  # weights of 7 bits, since a CPU without VNNI saturates on sums of 8-bit products
                extra_options={
                    "CalibMovingAverage": True,  # the mean of the pictures' extremes, which one outlier cannot stretch
                    "OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"],
                },
            )
            OnnxRunner(path.read_bytes(), config)  # a graph that cannot be loaded is not written
            return onnx.load(path)
    finally:
        logging.disable(logging.NOTSET)


def _mark_constants(graph: onnx.GraphProto) -> None:
    """The quantiser names its copy of a shared bias by adding digits, and `val_16` would become another's `val_162`."""
    names = {constant.name for constant in graph.initializer}
    for value in (*graph.initializer, *graph.value_info):
        value.name += ".constant" * (value.name in names)
    for node in graph.node:
        node.input[:] = [name + ".constant" * (name in names) for name in node.input]


def _sample(train: Dataset, config: Config) -> Iterator[Image.Image]:
    rng = np.random.default_rng(0)
    for image in rng.permutation(len(train.images))[:_PICTURES].tolist():
        picture = decode(train, image, config).image
        tiles = tiles_of(*picture.size, config.TILE if config.is_tiled else max(picture.size))
        yield picture.crop(tiles[rng.integers(len(tiles))].box.tolist())


def _heavy_nodes(graph: onnx.GraphProto) -> list[str]:
    """Products with weights, and what lies between two convolutions, so that a ResNet stays in 8 bits throughout."""
    weights = {constant.name: constant.dims for constant in graph.initializer}
    makers = {node.output[0]: node for node in graph.node}
    chosen: dict[str, onnx.NodeProto] = {}
    for node in graph.node:
        if not _HEAVY_LAYER.search(node.name) or _FIRST_STAGE.search(node.name):
            continue
        sources = [makers[name].op_type if name in chosen else None for name in node.input]
        match node.op_type:
            case "Conv":
                is_chosen = node.input[1] in weights and weights[node.input[1]][1] > 1  # depthwise ones lose too much
            case "MatMul" | "Gemm":
                is_chosen = node.input[1] in weights
            case "Relu" | "MaxPool" | "Add":
                is_chosen = all(sources) and not {"MatMul", "Gemm"} & set(sources)
            case _:
                is_chosen = False
        if is_chosen:
            chosen[node.output[0]] = node
    return [node.name for node in chosen.values()]
