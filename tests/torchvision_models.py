"""torchvision's detectors with random weights that give varied, confident detections."""

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision.models import detection
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

SIZES = {"TEST.SCALE": 160, "TEST.MAX_SIZE": 224}


def their_model(kind, depth, classes=5, **options):
    torch.manual_seed(depth)
    levels = {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(256, 256)} if kind == "retinanet" else {}
    body = torchvision.models.get_model(f"resnet{depth}", norm_layer=torchvision.ops.FrozenBatchNorm2d)
    for name, buffer in body.named_buffers():
        low, high = (0.3, 0.9) if name.endswith("weight") else (0.7, 1.3) if name.endswith("var") else (-0.2, 0.2)
        buffer.uniform_(low, high)
    backbone = detection.backbone_utils._resnet_fpn_extractor(body, 3, **levels)
    origin = {"faster": detection.FasterRCNN, "mask": detection.MaskRCNN, "retinanet": detection.RetinaNet}
    origin = (origin | {"keypoint": detection.KeypointRCNN})[kind]
    if kind == "retinanet":
        options = {"detections_per_img": 100} | options
    model = origin(backbone, classes, min_size=SIZES["TEST.SCALE"], max_size=SIZES["TEST.MAX_SIZE"], **options)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "cls_score.weight" in name or ("head" in name and "roi" not in name and name.endswith("weight")):
                weight *= 8 if "cls_score" in name else 2.5
            elif name.endswith("bias") and "classification_head.cls_logits" in name:
                weight += 1.5 + torch.randn_like(weight) * 0.05
            elif name.endswith("bias"):
                weight += torch.randn_like(weight) * 0.05
    return model.eval()


def photograph(width, height):
    """Blotches of several sizes."""
    rng = np.random.default_rng(width)
    layers = [Image.fromarray(rng.integers(256, size=(cells, cells, 3), dtype=np.uint8)) for cells in (4, 12, 40)]
    return Image.fromarray(np.mean([layer.resize((width, height)) for layer in layers], 0).astype(np.uint8))


@torch.no_grad()
def their_detections(model, picture):
    return model([torchvision.transforms.functional.to_tensor(picture)])[0]


def assert_same_detections(boxes, scores, labels, expected):
    """Boxes within 0.1 px and scores within 1e-3. Gives the place in `expected` of each."""
    assert len(boxes) == len(expected["boxes"]) > 5
    ours = np.column_stack([np.asarray(boxes) / 0.1, np.asarray(scores) / 1e-3, np.asarray(labels) * 2])
    theirs = np.column_stack([expected["boxes"] / 0.1, expected["scores"] / 1e-3, expected["labels"] * 2])
    distances = np.abs(ours[:, None] - theirs).max(2)
    assert distances.min(1).max() < 1
    assert distances.min(0).max() < 1
    return distances.argmin(1)
