"""Writing an ONNX model, once ONNX Runtime has been seen to give our own detections with it."""

import importlib.util
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array
from rcnn_cli.data.images.arrays import from_array
from rcnn_cli.data.loading.collate import collate
from rcnn_cli.data.loading.examples import unlabelled_example
from rcnn_cli.data.loading.transforms import padded
from rcnn_cli.files.atomic import write_bytes
from rcnn_cli.inference.pictures import for_one_tile
from rcnn_cli.inference.runner import THRESHOLD, InferenceRunner
from rcnn_cli.inference.tiles import OVERLAP
from rcnn_cli.inference.views import uses_views
from rcnn_cli.messages import InputError, RunError, log
from rcnn_cli.model.detector import Detector
from rcnn_cli.runtime.device import Runtime
from rcnn_cli.structures import ImageDetections
from rcnn_cli.weights.types import Classes

SIZES = "any height and width"
_INPUT = "uint8 RGB [height, width, 3]"
_DEEP_INPUT = "float32 [height, width, 1 or 3] with the file's own levels"
_MOST_BYTES = 2_000_000_000  # which leaves the graph room under protobuf's limit of 2 GiB
_COMPARED = 20  # of an image's detections; further down, near ties fall either way


def export_onnx(model: Detector, classes: Classes, threshold: float, path: Path) -> dict[str, Any]:
    if model.config.stored_proposals:
        raise InputError("A Fast R-CNN needs stored proposals, so it has no graph that starts from a picture.")
    if (size := sum(tensor.nbytes for tensor in model.state_dict().values())) > _MOST_BYTES:
        raise InputError(f"The model's weights take {size / 1e9:.1f} GB, and an ONNX file holds at most 2 GB.")
    if uses_views(model.config):
        raise InputError("An ONNX model takes one look at a picture. Turn test-time augmentation off to export it.")
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not importlib.util.find_spec(name)]:
        raise InputError(f"Exporting to ONNX needs the `onnx` extra: pip install {' '.join(missing)}")
    from rcnn_cli.export.onnx_network import onnx_model, output_names

    if model.config.is_tiled:
        model.config = for_one_tile(model.config)
    log.info("Tracing the model, which takes a minute or so.")
    for chatty in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        graph = onnx_model(model)
    labels = dict(enumerate(classes.names, 1))
    facts = {
        "classes": json.dumps(["__background__", *classes.names], ensure_ascii=False),
        "category_ids": json.dumps([None, *classes.ids]),
        "threshold": json.dumps(threshold),
        "pixel_range": json.dumps(model.config.PIXEL_RANGE),
        "image": f"{_DEEP_INPUT if model.config.PIXEL_RANGE else _INPUT}, of {SIZES}",
    }
    tiling = []
    if model.config.is_tiled:
        facts["tile"] = json.dumps({"side": model.config.TILE, "least_overlap": OVERLAP})
        tiling = [f"The model works on tiles of {model.config.TILE} pixels, and the graph takes one at a time."]
    for key, value in facts.items():
        graph.metadata_props.add(key=key, value=value)
    content = graph.SerializeToString()
    box_error, score_error = _check(graph, model)
    write_bytes(path, content)
    return {
        "file": str(path),
        "labels": labels,
        "sizes": SIZES,
        "threshold": threshold,
        "pixel_range": model.config.PIXEL_RANGE,
        "box_error": box_error,
        "score_error": score_error,
        "notes": [
            f"It takes a picture as {facts['image']}, and resizes it itself.",
            *tiling,
            f"In ONNX Runtime, on pictures of three sizes, its boxes are within {box_error:.1g} px of ours and its "
            f"scores within {score_error:.1g}.",
        ],
        "python": _python(model.config, output_names(model.config), threshold, path),
    }


def _python(config: Config, outputs: list[str], threshold: float, path: Path) -> str:
    if config.PIXEL_RANGE:
        image = 'numpy.atleast_3d(numpy.asarray(PIL.Image.open("photo.png"), "float32"))'
    else:
        image = 'numpy.asarray(PIL.Image.open("photo.jpg").convert("RGB"))'
    return (
        "import numpy, onnxruntime, PIL.Image\n"
        f"session = onnxruntime.InferenceSession({str(path)!r})\n"
        f"image = {image}\n"
        'found = session.run(None, {"image": image})\n'
        f"{', '.join(outputs)} = (each[found[1] >= {threshold}] for each in found)\n"
    )


def _check(graph: Any, model: Detector) -> tuple[float, float]:
    """The largest errors. A trained model sees nothing in made-up images, so both get a score threshold of 0."""
    import onnx
    import onnxruntime

    runner = InferenceRunner(model, Runtime(torch.device("cpu")), lowest_score=0)
    config = model.config
    for constant in graph.graph.initializer:
        if constant.name.endswith(THRESHOLD):
            constant.CopyFrom(onnx.numpy_helper.from_array(np.zeros(constant.dims, np.float32), constant.name))
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    test = config.TEST
    errors = []
    for width, height in ((1.7, 1.3), (0.6, 0.8), (2.1, 0.7)):
        image = _blotches(round(width * test.SCALE) + 1, round(height * test.SCALE) + 1)
        if config.PIXEL_RANGE:
            image = np.interp(image, (0, 255), config.PIXEL_RANGE).astype(np.float32)
        example = unlabelled_example(from_array(image, config.PIXEL_RANGE).image, config)
        canvas = padded(example.transform.size, config.pad_multiple).tolist()
        ((ours,),) = runner([collate([example], (canvas[0], canvas[1]))])
        errors.append(_errors(ours, session.run(None, {"image": image})))
    box_error, score_error = np.max(errors, 0).tolist()
    return box_error, score_error


def _errors(ours: ImageDetections, theirs: list[Array]) -> tuple[float, float]:
    boxes, scores, labels, *further = theirs
    extras = dict(zip([name for name in ("masks", "keypoints") if name in ours.extras], further))
    best = slice(_COMPARED)
    box_errors = np.abs(ours.boxes[best, None] - boxes).max(2)
    score_errors = np.abs(ours.scores[best, None] - scores)
    agree = (box_errors < 0.5) & (score_errors < 5e-3) & (ours.labels[best, None] == labels)
    if "keypoints" in extras:  # on a heatmap with no clear peak, rounding can move one
        apart = np.abs(ours.extras["keypoints"][best, None] - extras["keypoints"]).max(3)
        agree &= np.median(apart, axis=2) < 1.5
    if "masks" in extras:
        agree &= np.abs(ours.extras["masks"][best, None] - extras["masks"]).mean((2, 3)) < 5e-3
    if not len(agree) or agree.any(1).mean() < 0.8:  # NMS may settle a close call the other way
        raise RunError(
            f"The ONNX model gives only {agree.any(1).sum()} of our {len(agree)} best detections, "
            "so it was not written."
        )
    rows = np.flatnonzero(agree.any(1))
    nearest = np.where(agree, box_errors, np.inf).argmin(1)[rows]
    return float(box_errors[rows, nearest].max()), float(score_errors[rows, nearest].max())


def _blotches(width: int, height: int) -> Array:
    rng = np.random.default_rng(width)
    layers = [Image.fromarray(rng.integers(256, size=(cells, cells, 3), dtype=np.uint8)) for cells in (5, 13, 47)]
    return np.asarray(np.mean([np.asarray(layer.resize((width, height))) for layer in layers], 0), np.uint8)
