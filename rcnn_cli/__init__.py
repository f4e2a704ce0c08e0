"""Faster R-CNN with a feature pyramid: train, evaluate and debug it on COCO-format data.

Shapes are written with one legend throughout:

    B  images              A  anchors of an image      G  ground-truth slots
    R  RoIs of an image    K  classes, background (0) included
    C  channels            H, W  height and width of the padded input (the *canvas*) or of a feature map

Boxes are half-open (x1, y1, x2, y2) floats in network-input pixels unless a name says otherwise, and every pair of
lengths that goes with them is (width, height). Padding travels with a boolean `valid`.
"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rcnn_cli.messages import InputError

if TYPE_CHECKING:
    from rcnn_cli.inference.predictor import Predictor

__all__ = ["InputError", "load"]


def load(
    model: str | os.PathLike[str],
    device: str = "auto",
    *,
    precision: str = "auto",
    plain: bool = False,
    cfg: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, object] | None = None,
) -> "Predictor":
    """A detector from a run's folder or any weights. The other arguments are the command line's options."""
    from rcnn_cli.config.keys import checked
    from rcnn_cli.config.merge import Request
    from rcnn_cli.config.parse import read_layers
    from rcnn_cli.inference.predictor import Predictor
    from rcnn_cli.runtime.device import Hardware

    cli_overrides = {name: checked(name, value, "In `overrides`") for name, value in (overrides or {}).items()}
    request = Request(tuple(read_layers(os.fspath(cfg))) if cfg else (), cli_overrides)
    return Predictor(os.fspath(model), request, Hardware(str(device), precision, plain, owns_process=False))
