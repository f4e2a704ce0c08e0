"""Checking that a graph gives our own detections in ONNX Runtime, before it is written."""

from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnxruntime import InferenceSession
from PIL import Image

from rcnn_cli.export.onnx.preprocess import preprocessing_graph
from rcnn_cli.inference.onnx_runner import InputShape, OnnxRunner
from rcnn_cli.inference.runner import THRESHOLD, InferenceRunner
from rcnn_cli.messages import RunError
from rcnn_cli.model.detector import Detector
from rcnn_cli.runtime.device import Runtime
from rcnn_cli.structures import Batch, ImageDetections

_COMPARED = 20  # of an image's detections; further down, near ties fall either way


class Tolerance(NamedTuple):
    pixels: float
    probability: float
    share: float  # of the detections that must agree, since NMS may settle a close call the other way


STRICT, OF_HALF = Tolerance(0.5, 5e-3, 0.8), Tolerance(2, 2e-2, 0.5)


def largest_errors(
    graph: onnx.ModelProto, model: Detector, frame: InputShape | None, tolerance: Tolerance
) -> tuple[float, float]:
    """Of boxes and of scores. A trained model sees nothing in made-up images, so both get a score threshold of 0."""
    unfiltered = onnx.ModelProto()
    unfiltered.CopyFrom(graph)
    for constant in unfiltered.graph.initializer:
        if constant.name.endswith(THRESHOLD):
            constant.CopyFrom(onnx.numpy_helper.from_array(np.zeros(constant.dims, np.float32), constant.name))
    theirs = OnnxRunner(unfiltered.SerializeToString(), model.config)
    ours = InferenceRunner(model, Runtime(torch.device("cpu")), lowest_score=0)
    side = model.config.TEST.SCALE
    various = [(round(x * side) + 1, round(y * side) + 1) for x, y in ((1.7, 1.3), (0.6, 0.8), (2.1, 0.7))]
    pictures = [
        blotches(size, seed) for seed, size in enumerate([frame.size] * min(frame.batch, 2) if frame else various)
    ]
    # Ours starts from the graph's own resized pixels. A few of those round the other way, and the detections in such a
    # picture are so nearly tied that this would reorder them.
    feeding = InferenceSession(preprocessing_graph(model.config, graph.ir_version, frame).SerializeToString())
    each = []
    for picture, found in zip(pictures, theirs(pictures)):
        fed: list[Any] = [torch.from_numpy(rows[:1]) for rows in feeding.run(None, {"image": theirs.feed([picture])})]
        each.append(errors(ours.detect(Batch(*fed)).by_image()[0], found, tolerance))
    box_error, score_error = np.max(each, 0).tolist()
    return box_error, score_error


def errors(ours: ImageDetections, theirs: ImageDetections, tolerance: Tolerance = STRICT) -> tuple[float, float]:
    """The largest differences in a box and in a score. Too few of our best detections among `theirs` is an error."""
    ours = ours.select(slice(_COMPARED))
    box_errors = np.abs(ours.boxes[:, None] - theirs.boxes).max(2)
    score_errors = np.abs(ours.scores[:, None] - theirs.scores)
    agree = (box_errors < tolerance.pixels) & (score_errors < tolerance.probability)
    agree &= ours.labels[:, None] == theirs.labels
    apart = {name: np.abs(ours.extras[name][:, None] - rows) for name, rows in theirs.extras.items()}
    if "keypoints" in apart:  # on a heatmap with no clear peak, rounding can move one
        agree &= np.median(apart["keypoints"].max(3), axis=2) < 1 + tolerance.pixels
    if "masks" in apart:
        agree &= apart["masks"].mean((2, 3)) < tolerance.probability
    if not len(agree) or agree.any(1).mean() < tolerance.share:
        raise RunError(
            f"The ONNX model gives only {agree.any(1).sum()} of our {len(agree)} best detections, "
            "so it was not written."
        )
    rows = np.flatnonzero(agree.any(1))
    nearest = np.where(agree, box_errors, np.inf).argmin(1)[rows]
    return float(box_errors[rows, nearest].max()), float(score_errors[rows, nearest].max())


def blotches(size: tuple[int, int], seed: int = 0) -> Image.Image:
    """A made-up picture, with detail at several scales."""
    rng = np.random.default_rng(seed)
    layers = [Image.fromarray(rng.integers(256, size=(cells, cells, 3), dtype=np.uint8)) for cells in (5, 13, 47)]
    return Image.fromarray(np.mean([np.asarray(layer.resize(size)) for layer in layers], 0).astype(np.uint8))
