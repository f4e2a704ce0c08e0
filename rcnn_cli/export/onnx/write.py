"""Writing an ONNX file: the graph is traced, checked against our own detections, and described in its metadata."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rcnn_cli.config.merge import updated
from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Dataset
from rcnn_cli.data.loading.transforms import tile_zoom
from rcnn_cli.files.atomic import write_bytes
from rcnn_cli.inference.onnx_runner import InputShape, output_names
from rcnn_cli.inference.tiles import OVERLAP
from rcnn_cli.inference.views import uses_views
from rcnn_cli.messages import InputError, log
from rcnn_cli.model.detector import Detector
from rcnn_cli.weights.checkpoint import FORMAT_VERSION, describe
from rcnn_cli.weights.load_detector import classes_found_by, threshold_of
from rcnn_cli.weights.onnx_file import require_onnx
from rcnn_cli.weights.types import Classes, Weights

_MOST_BYTES = 2_000_000_000  # which leaves the graph room under protobuf's limit of 2 GiB
_MOST_INPUT_PIXELS = 1 << 27  # in a fixed batch, which the graph holds as floats several times over


class OnnxOptions(NamedTuple):
    size: tuple[int, int] | None = None
    batch: int | None = None
    precision: str = "fp32"

    def frame(self, config: Config) -> InputShape | None:
        """What a graph of fixed shapes would take, or None for one that takes any picture."""
        if self.size is None and self.batch is None:
            return None
        tile = (config.TILE, config.TILE) if config.is_tiled else None
        if not (size := self.size or tile):
            raise InputError("--batch needs the width and height of the pictures too, such as --size 1280x720.")
        if tile and size != tile:
            raise InputError(
                f"The model works on tiles, so its --size is {config.TILE}x{config.TILE}. "
                "To have it shrink whole pictures instead, add TILE 0."
            )
        if (self.batch or 1) * size[0] * size[1] > _MOST_INPUT_PIXELS:
            raise InputError(f"--size and --batch come to over {_MOST_INPUT_PIXELS:,} pixels, which is the limit.")
        return InputShape(self.batch or 1, size)


def require_exportable(model: Detector) -> None:
    if model.config.stored_proposals:
        raise InputError("A Fast R-CNN needs stored proposals, so it has no graph that starts from a picture.")
    if (size := sum(tensor.nbytes for tensor in model.state_dict().values())) > _MOST_BYTES:
        raise InputError(f"The model's weights take {size / 1e9:.1f} GB, and an ONNX file holds at most 2 GB.")
    if uses_views(model.config):
        raise InputError("An ONNX model takes one look at a picture. Turn test-time augmentation off to export it.")
    require_onnx("Exporting to ONNX")


def write_onnx(
    model: Detector, weights: Weights, path: Path, frame: InputShape | None, precision: str, train: Dataset | None
) -> dict[str, Any]:
    """Return what `rcnn export --json` says of the file. int8 is calibrated on `train`."""
    from rcnn_cli.export.onnx import check, int8, network  # these need the `onnx` extra

    config, threshold, is_half = model.config, threshold_of(weights), precision == "fp16"
    log.info("Tracing the model.")
    model.config = _for_one_tile(config) if config.is_tiled else config
    try:
        graph = network.onnx_model(model, frame, torch.float16 if is_half else torch.float32)
        box_error, score_error = check.largest_errors(graph, model, frame, check.OF_HALF if is_half else check.STRICT)
    finally:
        model.config = config
    if precision == "int8":
        assert train is not None
        graph = int8.quantised(graph, config, train)
    classes = classes_found_by(config, weights)
    facts = _metadata(config, classes, threshold, frame)
    record = {"format_version": FORMAT_VERSION, **describe(config, weights.classes), "threshold": threshold}
    facts["rcnn"] = json.dumps(record | {"classes_are_known": weights.classes.are_known})
    for key, value in facts.items():
        graph.metadata_props.add(key=key, value=value)
    write_bytes(path, graph.SerializeToString())
    tiling = [f"The model works on tiles of {config.TILE} pixels, which the caller cuts."] * config.is_tiled
    return {
        "file": str(path),
        "labels": dict(enumerate(classes.names, 1)),
        "sizes": f"{frame.size[0]}x{frame.size[1]}" if frame else "any height and width",
        "batch": frame and frame.batch,
        "precision": precision,
        "threshold": threshold,
        "pixel_range": config.PIXEL_RANGE,
        "box_error": box_error,
        "score_error": score_error,
        "notes": [
            f"It takes {facts['image']}, and does the resizing itself.",
            *tiling,
            f"In ONNX Runtime{', before quantising' * (precision == 'int8')}, its network's boxes are within "
            f"{box_error:.1g} px of ours and its scores within {score_error:.1g}.",
        ],
        "python": _python(config, frame, threshold, path),
    }


def _for_one_tile(config: Config) -> Config:
    """The config under which a whole tile, given as a picture, is resized as it is among the others."""
    side = round(config.TILE * float(tile_zoom(config.TEST.SCALE, config.TEST.MAX_SIZE, config)))
    return updated(config, {"TEST.SCALE": side, "TEST.MAX_SIZE": side, "TILE": 0})


def _metadata(config: Config, classes: Classes, threshold: float, frame: InputShape | None) -> dict[str, str]:
    """What someone else's program needs to know."""
    shape = list(frame.shape) if frame else f"[height, width, {'1 or 3' if config.PIXEL_RANGE else 3}]"
    image = f"float32 {shape} with the file's own levels" if config.PIXEL_RANGE else f"uint8 RGB {shape}"
    facts = {
        "classes": ["__background__", *classes.names],
        "category_ids": [None, *classes.ids],
        "threshold": threshold,
        "pixel_range": config.PIXEL_RANGE,
        **({"tile": {"side": config.TILE, "least_overlap": OVERLAP}} if config.is_tiled else {}),
    }
    written = {name: json.dumps(value, ensure_ascii=False) for name, value in facts.items()}
    return written | {"image": image if frame else f"{image}, of any height and width"}


def _python(config: Config, frame: InputShape | None, threshold: float, path: Path) -> str:
    if config.PIXEL_RANGE:
        image = 'numpy.atleast_3d(numpy.asarray(PIL.Image.open("photo.png"), "float32"))'
    else:
        image = 'numpy.asarray(PIL.Image.open("photo.jpg").convert("RGB"))'
    run = 'session.run(None, {"image": image})'
    if frame:
        image += f"  # of {frame.size[0]}x{frame.size[1]}\nimages = numpy.broadcast_to(image, {frame.shape}).copy()"
        run = '[each[0] for each in session.run(None, {"image": images})]  # those of the first picture'
    return (
        "import numpy, onnxruntime, PIL.Image\n"
        f"session = onnxruntime.InferenceSession({str(path)!r})\n"
        f"image = {image}\n"
        f"found = {run}\n"
        f"{', '.join(output_names(config))} = (each[found[1] >= {threshold}] for each in found)\n"
    )
