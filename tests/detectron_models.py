"""Detectron's parameters with random values, and its Faster R-CNN written straight from its description.

This shares no code with the package. Boxes have inclusive corners.
"""

import json
import math
import pickle

import numpy as np
import torch
import torch.nn.functional as F
from torchvision.ops import roi_align

from tests.support import GOLDEN


def listed_parameters():
    return json.loads((GOLDEN / "model_params.json").read_text()) if GOLDEN.exists() else {}


def random_blobs(config_name):
    torch.manual_seed(1)
    blobs = {}
    for name, (shape, _) in listed_parameters()[config_name].items():
        if name.endswith("_w"):
            gain = {"conv1_w": 0.03, "cls_score_w": 5, "bbox_pred_w": 1}.get(name, 0.3 if "rpn_bbox" in name else 1.1)
            blobs[name] = torch.randn(shape) * gain / math.sqrt(math.prod(shape[1:]))
        else:
            blobs[name] = torch.empty(shape).uniform_(*((0.4, 0.9) if name.endswith("_s") else (-0.1, 0.1)))
    return blobs


def write_checkpoint(path, blobs, **extras):
    arrays = {name: blob.numpy() for name, blob in blobs.items()}
    with path.open("wb") as file:
        pickle.dump({"blobs": arrays | {"fc7_b_momentum": np.zeros(3, "f")}, **extras}, file, 2)


def _decode(boxes, deltas):
    width, height = boxes[:, 2] - boxes[:, 0] + 1, boxes[:, 3] - boxes[:, 1] + 1
    x, y = boxes[:, 0] + width / 2 + deltas[:, 0] * width, boxes[:, 1] + height / 2 + deltas[:, 1] * height
    width, height = (side * deltas[:, at].clamp(max=math.log(62.5)).exp() for side, at in ((width, 2), (height, 3)))
    return torch.stack([x - width / 2, y - height / 2, x + width / 2 - 1, y + height / 2 - 1], 1)


def _clip(boxes, width, height):
    return boxes.clamp(min=0).minimum(torch.tensor([width, height] * 2) - 1)


def _nms(boxes, scores, threshold):
    waiting, kept, areas = scores.argsort(descending=True), [], (boxes[:, 2:] - boxes[:, :2] + 1).prod(1)
    while len(waiting):
        kept.append(int(waiting[0]))
        best, rest = boxes[waiting[0]], boxes[waiting]
        shared = (rest[:, 2:].minimum(best[2:]) - rest[:, :2].maximum(best[:2]) + 1).clamp(min=0).prod(1)
        waiting = waiting[shared / (areas[waiting] + areas[waiting[0]] - shared) < threshold]
    return kept


def faster_rcnn_fpn(blobs, rgb, scale, proposals):
    """Rows of (x1, y1, x2, y2, score, class) for a picture that is enlarged by the whole number `scale`."""

    def conv(x, name, stride=1):
        weight = blobs[f"{name}_w"]
        return F.conv2d(x, weight, blobs.get(f"{name}_b"), stride, weight.shape[2] // 2)

    def affine(x, name, stride=1, norm=None):
        return (
            conv(x, name, stride) * blobs[f"{norm or name}_bn_s"][:, None, None]
            + blobs[f"{norm or name}_bn_b"][:, None, None]
        )

    x = (torch.tensor(rgb[..., ::-1].copy()) - torch.tensor([102.9801, 115.9465, 122.7717])).permute(2, 0, 1)[None]
    x = F.interpolate(x, scale_factor=scale, mode="bilinear")
    x = F.pad(x, (0, -x.shape[3] % 32, 0, -x.shape[2] % 32))
    height, width = x.shape[2:]
    x, stages = F.max_pool2d(affine(x, "conv1", 2, "res_conv1").relu(), 3, 2, 1), {}
    for stage, blocks in zip((2, 3, 4, 5), (3, 4, 6, 3)):
        for block in range(blocks):
            name, stride = f"res{stage}_{block}", 2 if block == 0 and stage > 2 else 1
            y = affine(
                affine(affine(x, f"{name}_branch2a", stride).relu(), f"{name}_branch2b").relu(), f"{name}_branch2c"
            )
            x = (y + (x if block else affine(x, f"{name}_branch1", stride))).relu()
        stages[stage] = name, x
    inner, levels = None, {}
    for stage, (name, x) in reversed(stages.items()):
        lateral = conv(x, f"fpn_inner_{name}_sum" + "_lateral" * (stage < 5))
        inner = lateral if inner is None else lateral + F.interpolate(inner, scale_factor=2)
        levels[stage] = conv(inner, f"fpn_{name}_sum")
    levels[6] = levels[5][:, :, ::2, ::2]

    found = []
    for level, features in levels.items():
        hidden, stride, anchors = conv(features, "conv_rpn_fpn2").relu(), 2**level, []
        for ratio in (0.5, 1, 2):
            w, h = round(stride / ratio**0.5) * 8, round(round(stride / ratio**0.5) * ratio) * 8
            cell = (stride - 1) / 2 + torch.tensor([1 - w, 1 - h, w - 1, h - 1]) / 2
            anchors += [cell + torch.tensor([x, y, x, y]) * stride for y, x in np.ndindex(hidden.shape[2:])]
        scores = conv(hidden, "rpn_cls_logits_fpn2").flatten()
        deltas = conv(hidden, "rpn_bbox_pred_fpn2").reshape(3, 4, -1).transpose(1, 2).reshape(-1, 4)
        best = scores.argsort(descending=True)[:proposals]
        boxes = _clip(_decode(torch.stack(anchors)[best], deltas[best]), width, height)
        rows = torch.cat([boxes, scores[best, None]], 1)[(boxes[:, 2:] >= boxes[:, :2]).all(1)]
        found.append(rows[_nms(rows[:, :4], rows[:, 4], 0.7)])
    rois = torch.cat(found)[torch.cat(found)[:, 4].argsort(descending=True)[:proposals], :4]

    pooled = []
    for roi in rois:
        level = min(5, max(2, math.floor(4 + math.log2((roi[2:] - roi[:2] + 1).prod().sqrt() / 224 + 1e-6))))
        pooled.append(roi_align(levels[level], [roi[None]], 7, 1 / 2**level, 2, aligned=False).flatten())
    x = torch.stack(pooled)
    for name in ("fc6", "fc7"):
        x = F.linear(x, blobs[f"{name}_w"], blobs[f"{name}_b"]).relu()
    scores, deltas = (F.linear(x, blobs[f"{name}_w"], blobs[f"{name}_b"]) for name in ("cls_score", "bbox_pred"))
    scores, rows = scores.softmax(1), []
    for label in range(1, scores.shape[1]):
        boxes = _decode(rois / scale, deltas[:, 4 * label : 4 * label + 4] / torch.tensor([10, 10, 5, 5]))
        passing = scores[:, label] > 0.05
        boxes, some = _clip(boxes, rgb.shape[1], rgb.shape[0])[passing], scores[passing, label]
        rows += [[*boxes[kept].tolist(), float(some[kept]), label] for kept in _nms(boxes, some, 0.5)]
    return torch.tensor(sorted(rows, key=lambda row: -row[4])[:100])
