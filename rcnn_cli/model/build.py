"""From a config to a detector. This is the one place that knows which keys make which part."""

import copy
from contextlib import nullcontext
from typing import Any

from rcnn_cli.config.architectures import (
    BOX_HEADS,
    MASK_HEADS,
    OWN_BODY,
    anchor_kind,
    body_of,
    images_sharing_proposals,
    pyramid_levels,
)
from rcnn_cli.config.schema import Config
from rcnn_cli.config.validate import require_model
from rcnn_cli.messages import InputError
from rcnn_cli.model.anchors import AnchorGrid, AnchorLevel, fpn_levels, retina_level, single_level
from rcnn_cli.model.backbone.fpn import Fpn, LastMap, Neck
from rcnn_cli.model.backbone.interface import AdaptedBackbone, Backbone
from rcnn_cli.model.backbone.resnet import ResNet, ResNetDesign
from rcnn_cli.model.backbone.simple_pyramid import SimplePyramid
from rcnn_cli.model.backbone.timm import TimmBackbone
from rcnn_cli.model.detector import Detector
from rcnn_cli.model.faster_rcnn import FasterRcnn, RpnOnly, StoredProposals
from rcnn_cli.model.layers import conv_stack, msra, normal, xavier
from rcnn_cli.model.own_parts import NO_OWN_PARTS, OwnParts
from rcnn_cli.model.retinanet import RetinaNet
from rcnn_cli.model.roi_heads.box_head import BoxHead, FcTrunk, Res5Trunk
from rcnn_cli.model.roi_heads.cascade import Cascade, CascadePooler
from rcnn_cli.model.roi_heads.keypoint_head import KeypointHead
from rcnn_cli.model.roi_heads.mask_head import MaskHead
from rcnn_cli.model.roi_heads.pooler import HeadConfig, Pooler
from rcnn_cli.model.rpn.head import Rpn
from rcnn_cli.model.rpn.proposals import ProposalRules
from rcnn_cli.model.rpn.targets import AnchorRules
from rcnn_cli.model.seeding import InitialisingFrom, seeded
from rcnn_cli.ops.nms import suppression_limit


def build_detector(
    config: Config, own: OwnParts = NO_OWN_PARTS, initialise: bool = True, learns: bool = True
) -> Detector:
    """With initial weights that depend on `RNG_SEED` alone. One that is about to be loaded need not `initialise`.

    Finding which layers of a timm network to freeze takes a backward pass, which is left out unless the model `learns`.
    """
    require_model(config)
    kind = RetinaNet if config.RETINANET.RETINANET_ON else RpnOnly if config.MODEL.RPN_ONLY else FasterRcnn
    if own.detector and not (isinstance(own.detector, type) and issubclass(own.detector, kind)):
        raise InputError(f"The config describes a {kind.__name__}, so `detector` must be a subclass of that.")
    # A user's code may draw tensors that are no weights, which loading would leave as they are.
    draws = InitialisingFrom(config.RNG_SEED if initialise or own.detector or own.backbone is not None else None)
    is_all_ours = not own.detector and body_of(config).is_resnet  # others' code may draw from any generator
    with nullcontext() if is_all_ours else seeded(config.RNG_SEED), draws:
        body = build_backbone(config, own.backbone, learns)
        fpn = build_neck(config, body)
        if config.TRAIN.FREEZE_CONV_BODY:
            body.requires_grad_(False)
            fpn.requires_grad_(False)
        return (own.detector or kind)(config=config, body=body, fpn=fpn, **_heads(config, fpn.channels))


def build_backbone(config: Config, own: AdaptedBackbone | None = None, learns: bool = True) -> Backbone:
    body = body_of(config)
    if (own is None) == (config.MODEL.CONV_BODY == OWN_BODY):
        raise InputError(
            f"MODEL.CONV_BODY is {config.MODEL.CONV_BODY}, so the model takes no `backbone` from Python."
            if own
            else f"MODEL.CONV_BODY is {OWN_BODY}, so the model needs its `backbone`, which only Python can pass."
        )
    if own is not None:
        return copy.deepcopy(own)  # training must not change the caller's module
    if body.timm_name:
        return TimmBackbone.create(body.timm_name).freeze(config.TRAIN.FREEZE_AT if learns else 0)
    return ResNet(resnet_design(config), body.last_stage, config.TRAIN.FREEZE_AT)


def resnet_design(config: Config) -> ResNetDesign:
    return ResNetDesign(body_of(config).depth, config.RESNETS, config.GROUP_NORM)


def build_neck(config: Config, body: Backbone) -> Neck:
    if not config.FPN.FPN_ON:
        return LastMap(body.channels[-1])
    levels, norm = pyramid_levels(config), config.GROUP_NORM if config.FPN.USE_GN else None
    if len(set(body.strides)) == 1 or max(body.strides) < 32:
        return SimplePyramid(body.channels, body.strides, levels, config.FPN, norm)
    return Fpn(body.channels, body.strides, levels, config.FPN, norm, config.conventions.retina.p6_from_pyramid)


def _heads(config: Config, channels: int) -> dict[str, Any]:
    """The rest of the detector's arguments."""
    if config.RETINANET.RETINANET_ON:
        return {"grid": anchor_grid(config), "anchor_rules": anchor_rules(config)}
    rpn = StoredProposals(config.conventions.offset) if config.stored_proposals else build_rpn(config, channels)
    if config.MODEL.RPN_ONLY:
        return {"rpn": rpn}
    box_head = build_box_head(config, channels)
    mask_head = build_mask_head(config, channels, box_head) if config.MODEL.MASK_ON else None
    heads = {"rpn": rpn, "box_head": box_head, "mask_head": mask_head}
    return heads | {"keypoint_head": build_keypoint_head(config, channels)} if config.MODEL.KEYPOINTS_ON else heads


def anchor_levels(config: Config) -> list[AnchorLevel]:
    match anchor_kind(config):
        case "RPN":
            return single_level(config.RPN, config.conventions)
        case "FPN":
            return fpn_levels(config.FPN, config.conventions)
        case "RETINANET":
            numbers = range(config.FPN.RPN_MIN_LEVEL, config.FPN.RPN_MAX_LEVEL + 1)
            return [retina_level(number, config.RETINANET, config.conventions.retina) for number in numbers]


def anchor_grid(config: Config) -> AnchorGrid:
    return AnchorGrid(anchor_levels(config), config.conventions)


def anchor_rules(config: Config) -> AnchorRules:
    train, retina, offset = config.TRAIN, config.RETINANET, config.conventions.offset
    if not retina.RETINANET_ON:
        return AnchorRules(train.RPN_POSITIVE_OVERLAP, train.RPN_NEGATIVE_OVERLAP, train.RPN_STRADDLE_THRESH, offset)
    weakest = retina.NEGATIVE_OVERLAP if config.conventions.retina.resets_weak_matches else 0
    return AnchorRules(retina.POSITIVE_OVERLAP, retina.NEGATIVE_OVERLAP, -1, offset, weakest)


def proposal_rules(config: Config, training: bool) -> ProposalRules:
    conventions, limits = config.conventions, config.TRAIN if training else config.TEST
    sharers = images_sharing_proposals(config) if training else 1
    return ProposalRules(
        before_nms=limits.RPN_PRE_NMS_TOP_N,
        after_nms=max(1, limits.RPN_POST_NMS_TOP_N // sharers),
        nms_iou=suppression_limit(limits.RPN_NMS_THRESH, conventions),
        min_side=max(limits.RPN_MIN_SIZE, conventions.smallest_proposal),
        clip_to_canvas=not training and conventions.test_in_padding,
        max_log_growth=config.BBOX_XFORM_CLIP,
        offset=conventions.offset,
    )


def build_rpn(config: Config, channels: int) -> Rpn:
    in_training, in_testing = proposal_rules(config, training=True), proposal_rules(config, training=False)
    grid, rules = anchor_grid(config), anchor_rules(config)
    return Rpn(channels, grid, rules, in_training, in_testing, config.TRAIN, config.conventions)


def build_pooler(config: Config, head: HeadConfig) -> Pooler:
    finest_stride = 2**config.FPN.ROI_MIN_LEVEL if config.FPN.FPN_ON else body_of(config).stride
    is_cascade = head is config.FAST_RCNN and config.FAST_RCNN.CASCADE_IOUS
    return (CascadePooler if is_cascade else Pooler)(head, config.FPN, finest_stride, config.conventions)


def build_box_head(config: Config, channels: int) -> BoxHead:
    first, ious = _box_head_parts(config, channels), config.FAST_RCNN.CASCADE_IOUS
    if not ious:
        return BoxHead(**first)
    stages = () if config.FAST_RCNN.CASCADE_SHARES_HEAD else range(2, 2 + len(ious))
    return Cascade([BoxHead(**_box_head_parts(config, channels), stage=stage) for stage in stages], ious, **first)


def _box_head_parts(config: Config, channels: int) -> dict[str, Any]:
    options, conventions = config.FAST_RCNN, config.conventions
    kind = BOX_HEADS[options.ROI_BOX_HEAD]
    trunk: FcTrunk | Res5Trunk
    if kind.is_res5:
        trunk = Res5Trunk(resnet_design(config), options)
    else:
        convs = options.NUM_STACKED_CONVS if kind.convs is None else kind.convs
        norm = config.GROUP_NORM if kind.group_norm else None
        trunk = FcTrunk(channels, options, convs, norm, None if conventions.torch_head_init else xavier)
    return {
        "pool": build_pooler(config, options),
        "trunk": trunk,
        "model": config.MODEL,
        "train": config.TRAIN,
        "test": config.TEST,
        "conventions": conventions,
        "max_log_growth": config.BBOX_XFORM_CLIP,
    }


def build_mask_head(config: Config, channels: int, box_head: BoxHead) -> MaskHead:
    options = config.MRCNN
    kind = MASK_HEADS[options.ROI_MASK_HEAD]
    init = msra if options.CONV_INIT == "MSRAFill" else normal(0.001)
    if kind.is_res5:
        assert isinstance(box_head.trunk, Res5Trunk)
        # A method and not the module, whose weights would then be stored under two names.
        pool, convs, width = box_head.pool, box_head.trunk.res5.__call__, box_head.trunk.channels
    else:
        pool, width = build_pooler(config, options), options.CONV_HEAD_DIM or options.DIM_REDUCED
        norm = config.GROUP_NORM if kind.group_norm else None
        convs = conv_stack(channels, width, kind.convs or 0, norm, init, options.DILATION)
    return MaskHead(pool, convs, width, config.MODEL.NUM_CLASSES, init, options, config.TRAIN, config.conventions)


def build_keypoint_head(config: Config, channels: int) -> KeypointHead:
    return KeypointHead(build_pooler(config, config.KRCNN), channels, config.KRCNN, config.TRAIN, config.conventions)
