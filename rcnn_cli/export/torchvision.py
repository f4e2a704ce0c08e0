"""A detector as a state dict of torchvision's, where torchvision can compute the same thing."""

import io
from pathlib import Path
from typing import Any

import torch

from rcnn_cli.config.architectures import body_of
from rcnn_cli.config.keys import flatten
from rcnn_cli.config.merge import build
from rcnn_cli.config.schema import Config
from rcnn_cli.files.atomic import write_bytes
from rcnn_cli.messages import InputError
from rcnn_cli.model.detector import Detector
from rcnn_cli.weights.checkpoint import on_host
from rcnn_cli.weights.convert import key_maps, tensor_layouts
from rcnn_cli.weights.convert.infer_config import RETINA_ANCHORS_PER_CELL
from rcnn_cli.weights.types import PREPROCESSING_KEYS, Classes, Tensors

_COMMON = {
    "TILE": 0,
    "FPN.FPN_ON": True,
    "FPN.DIM": 256,
    "FPN.USE_GN": False,
    "FPN.COARSEST_STRIDE": 32,
    "MODEL.RPN_ONLY": False,
    "RESNETS.NUM_GROUPS": 1,
    "RESNETS.WIDTH_PER_GROUP": 64,
}
_AS_DEFAULT = (
    *PREPROCESSING_KEYS,
    *("MODEL.CONVENTIONS", "RESNETS.STEM_FUNC", "RESNETS.TRANS_FUNC", "RESNETS.SHORTCUT_FUNC"),
    *("TEST.BBOX_REG", "TEST.SOFT_NMS.ENABLED", "TEST.BBOX_VOTE.ENABLED", "BBOX_XFORM_CLIP"),
    *("TEST.CLASS_AGNOSTIC_NMS", "TEST.BBOX_AUG.ENABLED", "TEST.MASK_AUG.ENABLED", "TEST.KPS_AUG.ENABLED"),
)
_FASTER = {
    "MODEL.FASTER_RCNN": True,
    "MODEL.BBOX_REG_WEIGHTS": (10, 10, 5, 5),
    "FPN.RPN_MIN_LEVEL": 2,
    "FPN.RPN_MAX_LEVEL": 6,
    "FPN.ROI_MAX_LEVEL": 5,
    "FPN.ROI_CANONICAL_SCALE": 224,
    "FPN.ROI_CANONICAL_LEVEL": 4,
    "FPN.EXTRA_CONV_LEVELS": False,
    "FPN.RPN_ANCHOR_START_SIZE": 32,
    "FPN.RPN_ASPECT_RATIOS": (0.5, 1, 2),
    "TEST.RPN_MIN_SIZE": 0,
    "FAST_RCNN.ROI_BOX_HEAD": "fast_rcnn_heads.add_roi_2mlp_head",
    "FAST_RCNN.CASCADE_IOUS": (),
    "FAST_RCNN.MLP_HEAD_DIM": 1024,
    "FAST_RCNN.ROI_XFORM_RESOLUTION": 7,
    "FAST_RCNN.ROI_XFORM_SAMPLING_RATIO": 2,
}
_MASK = {
    "MRCNN.ROI_MASK_HEAD": "mask_rcnn_heads.mask_rcnn_fcn_head_v1up4convs",
    "MRCNN.DIM_REDUCED": 256,
    "MRCNN.CONV_HEAD_DIM": 0,
    "MRCNN.DILATION": 1,
    "MRCNN.CLS_SPECIFIC_MASK": True,
    "MRCNN.ROI_XFORM_RESOLUTION": 14,
    "MRCNN.ROI_XFORM_SAMPLING_RATIO": 2,
}
_KEYPOINTS = {
    "MODEL.MASK_ON": False,
    "KRCNN.NUM_STACKED_CONVS": 8,
    "KRCNN.CONV_HEAD_DIM": 512,
    "KRCNN.CONV_HEAD_KERNEL": 3,
    "KRCNN.ROI_XFORM_RESOLUTION": 14,
    "KRCNN.ROI_XFORM_SAMPLING_RATIO": 2,
    "KRCNN.USE_DECONV_OUTPUT": True,
    "KRCNN.UP_SCALE": 2,
    "KRCNN.INFERENCE_MIN_SIZE": 0,
}
_RETINA = {
    "FPN.RPN_MIN_LEVEL": 3,
    "FPN.RPN_MAX_LEVEL": 7,
    "RETINANET.ANCHOR_SCALE": 4,
    "RETINANET.SCALES_PER_OCTAVE": 3,
    "RETINANET.ASPECT_RATIOS": (0.5, 1, 2),
    "RETINANET.NUM_CONVS": 4,
    "RETINANET.SHARE_CLS_BBOX_TOWER": False,
    "RETINANET.CLASS_SPECIFIC_BBOX": False,
}


def export_torchvision(model: Detector, classes: Classes, threshold: float, path: Path) -> dict[str, Any]:
    """Write the state dict. Gives the Python that builds a model for it, and the name of each of its labels."""
    config = model.config
    _require_expressible(config)
    tensors = tensor_layouts.unfold_batch_norms(tensor_layouts.fc6_to_chw(on_host(model.state_dict())), 1e-5)
    labels = ["__background__", *classes.names]
    if config.RETINANET.RETINANET_ON and classes.names[0] in ("class_0", "unused_0"):  # it came from torchvision
        labels = labels[1:]
    elif config.RETINANET.RETINANET_ON:
        tensors |= _with_label_zero(tensors)
    elif config.MODEL.CLS_AGNOSTIC_BBOX_REG:  # torchvision has a box for each class, so each gets the shared one
        for name in ("box_head.deltas.weight", "box_head.deltas.bias"):
            tensors[name] = torch.cat([tensors[name][4:]] * len(labels))
    theirs = {ours: name for name, ours in key_maps.torchvision_detector(config.FPN.RPN_MIN_LEVEL).items()}
    content = io.BytesIO()
    torch.save(tensor_layouts.translated(tensors, theirs), content)
    write_bytes(path, content.getvalue())
    return {
        "file": str(path),
        "labels": dict(enumerate(labels)),
        "threshold": threshold,
        "pixel_range": config.PIXEL_RANGE,
        "notes": [],
        "python": _python(config, len(labels), path) + _python_for_use(config, threshold),
    }


def _require_expressible(config: Config) -> None:
    usual = flatten(build({"MODEL.CONVENTIONS": "torchvision"}))
    needed = {name: usual[name] for name in _AS_DEFAULT} | _COMMON
    needed |= _RETINA if config.RETINANET.RETINANET_ON else _FASTER | (_MASK if config.MODEL.MASK_ON else {})
    needed |= _KEYPOINTS if config.MODEL.KEYPOINTS_ON else {}
    settings = flatten(config) | {"TILE": max(0, config.TILE)}
    if not body_of(config).is_resnet:
        needed["MODEL.CONV_BODY"] = "FPN.add_fpn_ResNet50_conv5_body"
    if different := [
        f"{name} is {settings[name]!r}, not {value!r}" for name, value in needed.items() if settings[name] != value
    ]:
        raise InputError(
            f"torchvision's classes would give other detections than this model does: {'; '.join(different)}.\n"
            "Export it with --format onnx, or train with those values."
        )


def _with_label_zero(tensors: Tensors) -> Tensors:
    """torchvision's RetinaNet has a logit for label 0. Ours has none, so it gets one that never fires."""
    padded = {}
    for name, value in (("classes.weight", 0.0), ("classes.bias", -100.0)):
        rows = tensors[name].unflatten(0, (RETINA_ANCHORS_PER_CELL, -1))
        padded[name] = torch.cat([torch.full_like(rows[:, :1], value), rows], 1).flatten(0, 1)
    return padded


def _python_for_use(config: Config, threshold: float) -> str:
    """What a state dict has no place for."""
    lines = f"threshold = {threshold}  # keep the detections that score at least this\n"
    if config.PIXEL_RANGE:
        low, high = config.PIXEL_RANGE
        lines += (
            "def scaled(levels):  # from a picture's own levels [1 or 3, height, width] to the model's input\n"
            f"    return ((levels.float() - {low}) / {high - low}).clamp(0, 1).expand(3, -1, -1)\n"
        )
    return lines


def _python(config: Config, labels: int, path: Path) -> str:
    test, retina = config.TEST, config.RETINANET
    options = f"{labels}, min_size={test.SCALE}, max_size={test.MAX_SIZE}"
    if retina.RETINANET_ON:
        extra = "torchvision.ops.feature_pyramid_network.LastLevelP6P7(256, 256)"
        kind = "RetinaNet"
        levels = f", returned_layers=[2, 3, 4], extra_blocks={extra}"
        options += (
            f", score_thresh={retina.INFERENCE_TH}, nms_thresh={test.NMS}, "
            f"detections_per_img={test.DETECTIONS_PER_IM}, topk_candidates={retina.PRE_NMS_TOP_N}"
        )
    else:
        kind = "MaskRCNN" if config.MODEL.MASK_ON else "KeypointRCNN" if config.MODEL.KEYPOINTS_ON else "FasterRCNN"
        options += f", num_keypoints={config.KRCNN.NUM_KEYPOINTS}" * config.MODEL.KEYPOINTS_ON
        levels = ""
        before_nms = test.RPN_PRE_NMS_TOP_N if test.RPN_PRE_NMS_TOP_N > 0 else 10**9  # to torchvision, 0 means none
        options += (
            f", rpn_pre_nms_top_n_test={before_nms}, rpn_post_nms_top_n_test={test.RPN_POST_NMS_TOP_N}, "
            f"rpn_nms_thresh={test.RPN_NMS_THRESH}"
            f", box_score_thresh={test.SCORE_THRESH}, box_nms_thresh={test.NMS}, "
            f"box_detections_per_img={test.DETECTIONS_PER_IM}"
        )
    return (
        "import torch, torchvision\nfrom torchvision.models import detection\n"
        "backbone = detection.backbone_utils.resnet_fpn_backbone("
        f'backbone_name="resnet{body_of(config).depth}", weights=None, trainable_layers=5{levels})\n'
        f"model = detection.{kind}(backbone, {options}).eval()\n"
        f"model.load_state_dict(torch.load({str(path)!r}))\n"
    )
