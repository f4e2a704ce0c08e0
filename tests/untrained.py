"""Weights of the demo's network that were never trained, yet give varied detections."""

from pathlib import Path

import torch

from rcnn_cli.model.build import build_detector
from rcnn_cli.weights.checkpoint import describe, on_host, write_tensors
from rcnn_cli.weights.types import Classes
from tests.support import FAMILY, demo_config


def untrained(kind="faster", *layers, **facts):
    config = demo_config(FAMILY[kind], *layers)
    model = build_detector(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight *= 12 if name.endswith(("classes.weight", "objectness.weight")) else 1
    about = describe(config, Classes(("猫", "b", "c"), (4, 5, 6)))
    write_tensors(Path("model.safetensors"), on_host(model.state_dict()), about | facts)
    return "model.safetensors"
