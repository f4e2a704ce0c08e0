"""Faster R-CNN with a feature pyramid: train, evaluate and debug it on your own data.

Shapes are written with one legend throughout:

    B  images              A  anchors of an image      G  ground-truth slots
    R  RoIs of an image    K  classes, background (0) included
    D  detections          J  keypoints of an object   N  candidates of any kind
    F  foreground RoIs     P  stored proposals         M, S  the side of a mask or a heatmap
    C  channels            H, W  height and width of the padded input (the *canvas*) or of a feature map

Boxes are half-open (x1, y1, x2, y2) floats in network-input pixels unless a name says otherwise, and every pair of
lengths that goes with them is (width, height). Padding travels with a boolean `valid`.

A *group* is `TRAIN.IMS_PER_BATCH` images whose losses are normalised together. A batch is `NUM_GPUS` groups, on any
hardware.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rcnn_cli.api import Run, compare, evaluate, load, train
from rcnn_cli.messages import InputError, RunError

if TYPE_CHECKING:
    from rcnn_cli.model.faster_rcnn import FasterRcnn, RpnOnly
    from rcnn_cli.model.parameter_groups import ParameterGroup
    from rcnn_cli.model.retinanet import RetinaNet

__all__ = [
    "FasterRcnn",
    "InputError",
    "ParameterGroup",
    "RetinaNet",
    "RpnOnly",
    "Run",
    "RunError",
    "compare",
    "evaluate",
    "load",
    "train",
]
_OF_MODEL = {
    "FasterRcnn": "faster_rcnn",
    "RpnOnly": "faster_rcnn",
    "RetinaNet": "retinanet",
    "ParameterGroup": "parameter_groups",
}


def __getattr__(name: str) -> Any:
    """The model's classes import PyTorch, which `rcnn --help` should not wait for."""
    if name not in _OF_MODEL:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"rcnn_cli.model.{_OF_MODEL[name]}"), name)
