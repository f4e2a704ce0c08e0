"""The weights, images and objects that Detectron2 was given, made again by rule, and what it gave for them.

Changing a rule here makes `fixtures/detectron2.npz` useless. No rule uses Pillow, whose rounding varies by version.
"""

import json
import math
import pickle
import re
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

FIXTURE = Path(__file__).parent / "fixtures" / "detectron2.npz"
CLASSES = 5
MASKS_KEPT = 10  # of an image's best detections


class Sizes(NamedTuple):
    short_side: int
    max_side: int
    images: dict[str, tuple[int, int]]  # width and height, for detection
    training: tuple[tuple[int, int], ...]


# Large enough for RoIs on three levels. With no pyramid, the heads are over 1,000 channels wide, so those get less.
WITH_PYRAMID = Sizes(
    208, 288, {"doubled": (139, 104), "shrunk": (233, 341), "enlarged": (131, 97)}, ((163, 120), (331, 207))
)
WITHOUT_PYRAMID = Sizes(112, 160, {"doubled": (75, 56), "shrunk": (141, 211)}, ((91, 70), (231, 147)))

# The spread of a layer's weights, as a multiple of He's, by the end of its name. These give varied scores and boxes.
_GAINS = {
    "stem.conv1": 0.02,
    "objectness_logits": 0.5,
    "anchor_deltas": 0.1,
    "box_predictor.cls_score": 1.5,
    "box_predictor.bbox_pred": 0.5,
    "head.cls_score": 1.2,
    "head.bbox_pred": 0.3,
    "mask_head.predictor": 2.0,
}


def _rng(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def tensor_named(name, shape):
    """Uniform noise, seeded by Detectron2's name for the tensor."""
    noise = _rng(name).random(shape, np.float32)
    if name.endswith(("norm.weight", "running_var")):
        # Weak residual branches keep a deep random network from magnifying rounding errors.
        return (noise * 0.6 + 0.7) * (0.25 if name.endswith("conv3.norm.weight") else 1)
    if len(shape) == 1:
        return (noise - 0.5) * 0.2 - (4 if name == "head.cls_score.bias" else 0)
    unstaged = re.sub(r"box_predictor\.\d", "box_predictor", name)  # a cascade's stages all have the same gains
    gain = next((gain for layer, gain in _GAINS.items() if unstaged.endswith(f"{layer}.weight")), 0.9)
    # Filters that sum to 0 ignore what all places share, which would otherwise give every RoI the same class.
    noise -= noise.mean(tuple(range(1, len(shape))), keepdims=True)
    noise *= gain * math.sqrt(24 / math.prod(shape[1:]))
    return noise


def write_weights(path, shapes):
    """As Detectron2's model zoo stores a detector."""
    tensors = {name: tensor_named(name, shape) for name, shape in shapes.items()}
    with path.open("wb") as file:
        pickle.dump({"model": tensors, "__author__": "Detectron2 Model Zoo"}, file, 4)


def _boxes(rng, count, size):
    sides = rng.uniform(0.12, 0.95, (count, 2)) ** 1.5
    low = rng.random((count, 2)) * (1 - sides)
    return np.hstack([low, low + sides]) * np.tile(size, 2)


def image_of(size):
    """Overlapping rectangles with some grain, in RGB. Levels are multiples of 4, so doubling one axis is exact."""
    rng = _rng("image", *map(int, size))
    levels = np.full((size[1], size[0], 3), 28)
    rectangles = (_boxes(rng, 60, size) + np.tile(rng.random((60, 2)) * size, 2)) / 2
    for left, top, right, bottom in rectangles.astype(int):
        levels[top:bottom, left:right] = rng.integers(56, size=3)
    return (4 * (levels + rng.integers(8, size=levels.shape))).astype(np.uint8)


def objects_in(size):
    """Boxes, and labels from 1. Images of different sizes have different numbers of them."""
    rng, count = _rng("objects", *size), 3 + size[0] // 200 * 3
    return _boxes(rng, count, size).astype(np.float32), rng.integers(1, CLASSES + 1, count)


def proposals_in(size):
    """Four near each object, 40 anywhere, and the whole image. No edge is whole, so no mask target is a tie."""
    rng, near = _rng("proposals", *size), objects_in(size)[0].repeat(4, 0)
    near = near + rng.uniform(-0.2, 0.2, near.shape) * np.tile(near[:, 2:] - near[:, :2], 2)
    boxes = np.vstack([near, _boxes(rng, 40, size), [0, 0, *size]])
    return boxes.clip(0.3, np.tile(size, 2) - 0.6).astype(np.float32)


def mask_bands(boxes, size):
    """Each object's mask, as a rectangle in whole pixels: a band that crosses its box and runs off the image.

    With no corner and no slanted edge in sight, every way of sampling a mask gives the same targets.
    """
    bands = np.tile(np.array([-1, -1, 2, 2]) * np.tile(size, 2), (len(boxes), 1))
    for place, (band, box) in enumerate(zip(bands, boxes)):
        low, high = box[place % 2 :: 2]
        band[place % 2 :: 2] = round(low + 0.15 * (high - low)), round(low + 0.7 * (high - low))
    return bands


def gradient_summaries(named_parameters):
    """The length of each trained tensor's gradient, and its component along the tensor, as [N, 2]; and their names.

    They go by the tensors' own lengths. Neither that order nor the numbers depend on a tool's names or layout.
    """
    rows = []
    for name, weight in named_parameters:
        if weight.requires_grad:
            values, gradient = weight.detach().double(), weight.grad.double()
            length = values.norm().item()
            rows.append((length, name, gradient.norm().item(), torch.sum(gradient * values).item() / length))
    rows.sort()
    return np.array([row[2:] for row in rows]), [row[1] for row in rows]


@cache
def _stored():
    with np.load(FIXTURE, allow_pickle=False) as arrays:
        return dict(arrays)


def their_record(kind):
    """The `shapes` of that model's tensors, and its `losses`. A kind may have an array of its own for them."""
    if (own := _stored().get(f"{kind}/record")) is not None:
        return json.loads(own.tobytes())
    return json.loads(_stored()["records"].tobytes())[kind]


def their_gradients(kind):
    return _stored()[f"{kind}/gradients"]


def their_detections(kind, image):
    """Best first, with labels from 1."""
    rows = _stored()[f"{kind}/{image}"]
    return {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5]}


def their_masks(kind, image):
    """Stored as where each row differs from the one above, which compresses well."""
    return np.logical_xor.accumulate(_stored()[f"{kind}/{image}/masks"], axis=1)
