"""Detectron chooses the parts of a network by naming Python functions. This is what those names mean."""

import re
from typing import Literal, NamedTuple

from rcnn_cli.config.schema import Config
from rcnn_cli.messages import InputError

_BODY = re.compile(r"(?:FPN\.add_(fpn)_(?=.*conv5)|ResNet\.add_)ResNet(18|34|50|101|152)_conv([45])_body")
_TIMM_BODY = re.compile(r"timm/(\w+(?:\.[\w-]+)?)")
OWN_BODY = "python"  # the backbone is passed in as an object


class Body(NamedTuple):
    depth: int = 0  # of a ResNet; 0 for any other network
    last_stage: int = 5
    has_pyramid: bool = True
    stride: int = 32  # of the last stage
    timm_name: str = ""

    @property
    def is_resnet(self) -> bool:
        return self.depth > 0


class Head(NamedTuple):
    is_res5: bool = False
    convs: int | None = 0  # None: as many as the config says
    group_norm: bool = False


BOX_HEADS = {
    "fast_rcnn_heads.add_roi_2mlp_head": Head(),
    "head_builder.add_roi_2mlp_head": Head(),
    "fast_rcnn_heads.add_roi_Xconv1fc_head": Head(convs=None),
    "fast_rcnn_heads.add_roi_Xconv1fc_gn_head": Head(convs=None, group_norm=True),
    "ResNet.add_ResNet_roi_conv5_head": Head(is_res5=True),
}
MASK_HEADS = {
    "mask_rcnn_heads.mask_rcnn_fcn_head_v1up4convs": Head(convs=4),
    "mask_rcnn_heads.mask_rcnn_fcn_head_v1up4convs_gn": Head(convs=4, group_norm=True),
    "mask_rcnn_heads.mask_rcnn_fcn_head_v1up": Head(convs=2),
    "mask_rcnn_heads.mask_rcnn_fcn_head_v0upshare": Head(is_res5=True),
}

AnchorKind = Literal["RPN", "FPN", "RETINANET"]
# The keys of their sizes and of their ratios.
ANCHOR_KEYS: dict[AnchorKind, tuple[str, str]] = {
    "RPN": ("RPN.SIZES", "RPN.ASPECT_RATIOS"),
    "FPN": ("FPN.RPN_ANCHOR_START_SIZE", "FPN.RPN_ASPECT_RATIOS"),
    "RETINANET": ("RETINANET.ANCHOR_SCALE", "RETINANET.ASPECT_RATIOS"),
}


def body_of(config: Config) -> Body:
    if config.MODEL.CONV_BODY == OWN_BODY:
        return Body()
    if of_timm := _TIMM_BODY.fullmatch(config.MODEL.CONV_BODY):
        return Body(timm_name=of_timm[1])
    named = _BODY.fullmatch(config.MODEL.CONV_BODY)
    if not config.MODEL.CONV_BODY:
        raise InputError(
            "The config has no MODEL.CONV_BODY. To change a few keys of a shipped one, start it with `_BASE_: "
            "finetune`."
        )
    if named is None:
        raise InputError(
            f"MODEL.CONV_BODY {config.MODEL.CONV_BODY!r} is not supported. Use FPN.add_fpn_ResNet50_conv5_body, "
            "ResNet.add_ResNet50_conv4_body or ResNet.add_ResNet50_conv5_body, with a depth of 18, 34, 50, 101 or 152; "
            "or timm/NAME."
        )
    last_stage = int(named[3])
    stride = 32 if last_stage == 5 and config.RESNETS.RES5_DILATION == 1 else 16
    return Body(int(named[2]), last_stage, named[1] is not None, stride)


def anchor_kind(config: Config) -> AnchorKind:
    """The section that describes the model's anchors."""
    if config.RETINANET.RETINANET_ON:
        return "RETINANET"
    return "FPN" if config.FPN.FPN_ON and config.FPN.MULTILEVEL_RPN else "RPN"


def has_box_head(config: Config) -> bool:
    return not (config.RETINANET.RETINANET_ON or config.MODEL.RPN_ONLY)


def images_sharing_proposals(config: Config) -> int:
    """How many images `TRAIN.RPN_POST_NMS_TOP_N` is for.

    With a pyramid, Detectron lets a GPU's images compete for that many. Here each has its share, whatever the others.
    """
    return min(config.TRAIN.IMS_PER_BATCH, 2) if config.conventions.shared_proposals and config.FPN.FPN_ON else 1


def score_threshold_key(config: Config) -> str:
    """The key under whose value the model drops a detection."""
    return "RETINANET.INFERENCE_TH" if config.RETINANET.RETINANET_ON else "TEST.SCORE_THRESH"


def pyramid_levels(config: Config) -> range:
    """The levels that the model reads, 2 for P2."""
    fpn = config.FPN
    ends = [fpn.ROI_MIN_LEVEL, fpn.ROI_MAX_LEVEL] if has_box_head(config) else []
    ends += [] if config.stored_proposals else [fpn.RPN_MIN_LEVEL, fpn.RPN_MAX_LEVEL]
    return range(min(ends), max(ends) + 1)
