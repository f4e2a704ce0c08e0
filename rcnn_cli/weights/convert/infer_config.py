"""Reading a detector's architecture off its tensors, for weights that come with no config."""

import math
import re

from rcnn_cli.config.keys import Settings
from rcnn_cli.config.parse import read_layers
from rcnn_cli.config.skeletons import COCO_NAMES, COCO_SKELETON, mirror_twins
from rcnn_cli.model.backbone.resnet import BLOCKS
from rcnn_cli.weights.types import Tensors

RETINA_ANCHORS_PER_CELL = 9  # in every published RetinaNet


def count(tensors: Tensors, pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, name)) for name in tensors)


def body_settings(tensors: Tensors) -> Settings:
    blocks = tuple(count(tensors, rf"body\.res{stage}\.\d+\.convs\.0\.weight") for stage in (2, 3, 4))
    has_bottlenecks = "body.res2.0.convs.2.weight" in tensors
    depth = next(
        (depth for depth, known in BLOCKS.items() if known[:3] == blocks and (depth >= 50) == has_bottlenecks), 50
    )
    name = f"FPN.add_fpn_ResNet{depth}_conv5_body"
    if count(tensors, r"(rpn|box_head)\..*") and not count(tensors, r"fpn\..*"):
        name = f"ResNet.add_ResNet{depth}_conv{5 if count(tensors, 'body.res5.*') else 4}_body"
    outputs, width = tensors["body.res2.0.convs.1.weight"].shape[:2]
    settings = {"MODEL.CONV_BODY": name, "RESNETS.NUM_GROUPS": outputs // width, "RESNETS.WIDTH_PER_GROUP": width}
    if "body.stem.norm.weight" in tensors:
        settings["RESNETS.STEM_FUNC"] = "basic_gn_stem"
        settings["RESNETS.SHORTCUT_FUNC"] = "basic_gn_shortcut"
        settings["RESNETS.TRANS_FUNC"] = "bottleneck_gn_transformation"
    return settings


def class_count(tensors: Tensors) -> int:
    """Return the number of classes, including the background.

    A RetinaNet's shapes do not settle its anchors per cell, since its box regression may be class-specific. Where it
    seems to be, 9 anchors are assumed.
    """
    if "box_head.classes.bias" in tensors:
        return len(tensors["box_head.classes.bias"])
    if "classes.bias" not in tensors:
        return 2
    logits = len(tensors["classes.bias"])
    boxes = len(tensors["deltas.bias"]) // 4
    return (
        logits // (RETINA_ANCHORS_PER_CELL if boxes == logits and logits % RETINA_ANCHORS_PER_CELL == 0 else boxes) + 1
    )


def detector_config(tensors: Tensors) -> tuple[Settings, ...]:
    """Return config layers for `tensors`: the COCO baseline of their kind, then the settings read off their shapes."""
    has_pyramid = "fpn.lateral.p5.weight" in tensors
    if "classes.weight" in tensors:
        baseline = "retinanet"
    elif "box_head.classes.weight" not in tensors:
        baseline = "rpn"
    else:
        baseline = "e2e_mask_rcnn" if "mask_head.logits.weight" in tensors else "e2e_faster_rcnn"
    settings: Settings = body_settings(tensors) | {
        "MODEL.NUM_CLASSES": class_count(tensors),
        "TRAIN.DATASETS": (),
        "TEST.DATASETS": (),
    }
    if has_pyramid:
        settings |= {
            "FPN.DIM": len(tensors["fpn.lateral.p5.weight"]),
            "FPN.USE_GN": "fpn.lateral.p5.norm.weight" in tensors,
        }
    elif "conv5" in settings["MODEL.CONV_BODY"]:  # the published ones of this kind are all dilated
        settings["RESNETS.RES5_DILATION"] = 2
    if baseline == "retinanet":
        settings |= _retina_settings(tensors)
    elif baseline != "rpn":
        settings |= _box_head_settings(tensors) | _mask_head_settings(tensors) | _keypoint_head_settings(tensors)
    return (*read_layers(f"{baseline}_R-50-{'FPN' if has_pyramid else 'C4'}_1x"), settings)


def _retina_settings(tensors: Tensors) -> Settings:
    return {
        "RETINANET.NUM_CONVS": count(tensors, r"class_tower\.\d+\.weight"),
        "RETINANET.SHARE_CLS_BBOX_TOWER": "box_tower.0.weight" not in tensors,
        "RETINANET.CLASS_SPECIFIC_BBOX": class_count(tensors) > 2
        and len(tensors["deltas.bias"]) == 4 * len(tensors["classes.bias"]),
    }


def box_sharing(tensors: Tensors) -> Settings:
    """Return the `MODEL.CLS_AGNOSTIC_BBOX_REG` setting that the box head's shape implies, if there is a box head."""
    if "box_head.deltas.bias" not in tensors:
        return {}
    return {"MODEL.CLS_AGNOSTIC_BBOX_REG": len(tensors["box_head.deltas.bias"]) < 4 * class_count(tensors)}


def _box_head_settings(tensors: Tensors) -> Settings:
    settings: Settings = {"MODEL.FASTER_RCNN": "rpn.conv.weight" in tensors, **box_sharing(tensors)}
    if later := count(tensors, r"box_head\.later\.\d+\.classes\.weight"):
        # Tensors do not show the IoUs, which only training reads. These go on from the usual 0.6 and 0.7.
        settings["FAST_RCNN.CASCADE_IOUS"] = tuple(min(6 + index, 9) / 10 for index in range(later))
    if (fc6 := tensors.get("box_head.trunk.fc6.weight")) is None:
        return settings
    convs = count(tensors, r"box_head\.trunk\.convs\.\d+\.weight")
    channels = pooled_channels(tensors)
    head = "Xconv1fc_gn" if "box_head.trunk.convs.0.norm.weight" in tensors else "Xconv1fc" if convs else "2mlp"
    if convs:
        settings |= {"FAST_RCNN.NUM_STACKED_CONVS": convs, "FAST_RCNN.CONV_HEAD_DIM": channels}
    return settings | {
        "FAST_RCNN.ROI_BOX_HEAD": f"fast_rcnn_heads.add_roi_{head}_head",
        "FAST_RCNN.MLP_HEAD_DIM": len(fc6),
        "FAST_RCNN.ROI_XFORM_RESOLUTION": math.isqrt(fc6.shape[1] // channels),
    }


def pooled_channels(tensors: Tensors) -> int:
    """Return the number of channels of the RoI features that `fc6` flattens."""
    last = ("box_head.trunk.convs.0", "fpn.lateral.p5", *(f"body.res{stage}.0.shortcut" for stage in (5, 4)))
    return next(len(tensors[f"{layer}.weight"]) for layer in last if f"{layer}.weight" in tensors)


def _mask_head_settings(tensors: Tensors) -> Settings:
    if (logits := tensors.get("mask_head.logits.weight")) is None:
        return {}
    settings: Settings = {"MRCNN.DIM_REDUCED": logits.shape[1], "MRCNN.CLS_SPECIFIC_MASK": len(logits) > 1}
    if convs := count(tensors, r"mask_head\.convs\.\d+\.weight"):
        head = "v1up" if convs == 2 else "v1up4convs" + "_gn" * ("mask_head.convs.0.norm.weight" in tensors)
        settings |= {"MRCNN.ROI_MASK_HEAD": f"mask_rcnn_heads.mask_rcnn_fcn_head_{head}", "MRCNN.RESOLUTION": 28}
        width = len(tensors["mask_head.convs.0.weight"])
        settings["MRCNN.CONV_HEAD_DIM"] = 0 if width == logits.shape[1] else width
    return settings


def _keypoint_head_settings(tensors: Tensors) -> Settings:
    """The tensors do not name their points. Seventeen are taken to be COCO's."""
    if (logits := tensors.get("keypoint_head.logits.bias")) is None:
        return {}
    baseline = read_layers("e2e_keypoint_rcnn_R-50-FPN_1x")[-1]
    settings = {name: value for name, value in baseline.items() if name.startswith(("KRCNN.", "MODEL.KEYPOINTS_ON"))}
    is_coco = len(logits) == len(COCO_NAMES)
    return settings | {
        "KRCNN.NUM_STACKED_CONVS": count(tensors, r"keypoint_head\.convs\.\d+\.weight"),
        "KRCNN.CONV_HEAD_DIM": len(tensors["keypoint_head.convs.0.weight"]),
        "KRCNN.NUM_KEYPOINTS": len(logits),
        "KRCNN.NAMES": COCO_NAMES if is_coco else tuple(map(str, range(len(logits)))),
        "KRCNN.FLIP_IDX": mirror_twins(COCO_NAMES) if is_coco else (),
        "KRCNN.SKELETON": COCO_SKELETON if is_coco else (),
    }
