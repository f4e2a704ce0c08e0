"""Checks that involve several keys, and the refusal of what is not implemented."""

from rcnn_cli.config.architectures import ANCHOR_KEYS, BOX_HEADS, MASK_HEADS, anchor_kind, body_of, has_box_head
from rcnn_cli.config.keys import KEYS, Settings, flatten
from rcnn_cli.config.schema import Config
from rcnn_cli.config.skeletons import is_mirroring, oks_sigmas
from rcnn_cli.messages import InputError, log

Supported = dict[str, tuple[object, ...]]

# Each table gives the values that its keys may have. Any other would change the result in a way that is not built.
_MODEL_TYPES = ("generalized_rcnn", "retinanet", "rpn", "fast_rcnn", "faster_rcnn", "mask_rcnn", "keypoint_rcnn", "")
_WITHOUT_ROIS: Supported = {
    "MODEL.MASK_ON": (False,),
    "MODEL.KEYPOINTS_ON": (False,),
    "TEST.BBOX_AUG.ENABLED": (False,),
    "TEST.SOFT_NMS.ENABLED": (False,),
    "TEST.BBOX_VOTE.ENABLED": (False,),
}
_RETINANET: Supported = {
    "FPN.FPN_ON": (True,),
    "MODEL.FASTER_RCNN": (False,),
    "MODEL.RPN_ONLY": (False,),
    "RETINANET.SOFTMAX": (False,),
}
_BOX_HEAD: Supported = {"FAST_RCNN.ROI_BOX_HEAD": tuple(BOX_HEADS), "FAST_RCNN.ROI_XFORM_METHOD": ("RoIAlign",)}
_MASK_HEAD: Supported = {
    "MRCNN.ROI_MASK_HEAD": tuple(MASK_HEADS),
    "MRCNN.ROI_XFORM_METHOD": ("RoIAlign",),
    "MRCNN.UPSAMPLE_RATIO": (1,),
    "MRCNN.USE_FC_OUTPUT": (False,),
}
_KEYPOINT_HEAD: Supported = {
    "KRCNN.ROI_KEYPOINTS_HEAD": ("keypoint_rcnn_heads.add_roi_pose_head_v1convX",),
    "KRCNN.ROI_XFORM_METHOD": ("RoIAlign",),
    "KRCNN.USE_DECONV": (False,),
    "KRCNN.DECONV_KERNEL": (4,),
    "KRCNN.NMS_OKS": (False,),
    "KRCNN.KEYPOINT_CONFIDENCE": ("bbox",),
}
MIRRORING = ("TRAIN.USE_FLIPPED", "AUGMENT.VERTICAL_FLIPS", "AUGMENT.QUARTER_TURNS")
_LEAST_TILE = 32
_ASCENDING = [
    ("FPN.RPN_MIN_LEVEL", "FPN.RPN_MAX_LEVEL"),
    ("FPN.ROI_MIN_LEVEL", "FPN.ROI_MAX_LEVEL"),
    ("TRAIN.RPN_NEGATIVE_OVERLAP", "TRAIN.RPN_POSITIVE_OVERLAP"),
    ("RETINANET.NEGATIVE_OVERLAP", "RETINANET.POSITIVE_OVERLAP"),
    ("TRAIN.BG_THRESH_LO", "TRAIN.BG_THRESH_HI"),
]


def check_consistency(config: Config) -> None:
    settings = flatten(config)
    solver = config.SOLVER
    for low, high in _ASCENDING:
        if settings[low] > settings[high]:
            raise InputError(f"{low} ({settings[low]}) must not be above {high} ({settings[high]}).")
    if solver.LR_POLICY.startswith("steps_with"):
        name = "SOLVER.STEP_FRACTIONS" if solver.STEP_FRACTIONS else "SOLVER.STEPS"
        steps = list(settings[name])
        if steps[:1] != [0] or steps != sorted(steps):
            raise InputError(f"{name} must start with 0 and rise, as {sorted({0, *steps})} does, but it is {steps}.")
        if solver.LR_POLICY == "steps_with_lrs" and len(solver.LRS) != len(steps):
            raise InputError(f"SOLVER.LRS needs one rate for each of the {len(steps)} entries of {name}.")
    for name in ("AUGMENT.ZOOM", "FIT.SCALES"):
        if settings[name][0] > settings[name][1]:
            raise InputError(f"{name} must be the least and then the most, but it is {settings[name]}.")
    if (levels := config.PIXEL_RANGE) and not (len(levels) == 2 and levels[0] < levels[1]):
        raise InputError(f"PIXEL_RANGE must be a low level and a higher one, as in (0, 4095), but it is {levels}.")
    if 0 < config.TILE < _LEAST_TILE or len(config.TRAINED_SIZE) == 1:
        raise InputError(f"A tile (--tile, TILE) needs a side of {_LEAST_TILE} or more, and TRAINED_SIZE two sides.")
    if (config.GROUP_NORM.NUM_GROUPS > 0) == (config.GROUP_NORM.DIM_PER_GP > 0):
        raise InputError("One of GROUP_NORM.NUM_GROUPS and GROUP_NORM.DIM_PER_GP must be above 0, and the other -1.")


def warn_of_unread_anchors(config: Config) -> None:
    """Each kind of model has keys of its own for its anchors, and people often edit another kind's."""
    read = ANCHOR_KEYS[anchor_kind(config)]
    settings = flatten(config)
    others = [name for names in ANCHOR_KEYS.values() for name in names if name not in read]
    if not config.stored_proposals and (unread := [name for name in others if settings[name] != KEYS[name].default]):
        log.warning(f"This model does not read {' or '.join(unread)}. Its anchors are set by {' and '.join(read)}.")


def require_model(config: Config) -> None:
    """Refuse a config whose model cannot be built or run."""
    settings = flatten(config)
    _require(settings, {"MODEL.TYPE": _MODEL_TYPES})
    if settings["MODEL.TYPE"] == "retinanet":
        _require(settings, {"RETINANET.RETINANET_ON": (True,)}, " with MODEL.TYPE retinanet")
    if config.RETINANET.RETINANET_ON:
        _require(settings, _RETINANET | _WITHOUT_ROIS, " in a RetinaNet")
    elif config.MODEL.RPN_ONLY:
        _require(settings, _WITHOUT_ROIS, " with MODEL.RPN_ONLY")
    elif config.RPN.RPN_ON:
        _require(settings, {"MODEL.FASTER_RCNN": (True,)}, " with RPN.RPN_ON")
    _require_body(config, settings)
    if has_box_head(config):
        _require_heads(config, settings)
        _require_views(config, settings)
    if config.MODEL.KEYPOINTS_ON:
        _require_keypoint_head(config, settings)
    if config.stored_proposals:
        _require(settings, {"TILE": (0, -1)}, " with stored proposals")


def _require_body(config: Config, settings: Settings) -> None:
    body = body_of(config)
    fpn = config.FPN
    where = f" with {config.MODEL.CONV_BODY}"
    _require(settings, {"FPN.FPN_ON": (body.has_pyramid,)}, where)
    if body.depth < 50:  # these have no bottlenecks
        _require(settings, {"RESNETS.NUM_GROUPS": (1,)}, where)
    if not body.has_pyramid:
        _require(settings, {"RPN.STRIDE": (body.stride,)} if config.RPN.RPN_ON else {}, where)
        return
    _require(settings, {"RESNETS.RES5_DILATION": (1,)}, where)
    if not config.stored_proposals:
        coarsest = tuple(range(2, 8 if fpn.EXTRA_CONV_LEVELS else 7))
        of_anchors: Supported = {
            "FPN.MULTILEVEL_RPN": (True,),
            "FPN.RPN_MIN_LEVEL": (2, 3, 4, 5),
            "FPN.RPN_MAX_LEVEL": coarsest,
        }
        _require(
            settings,
            of_anchors,
            where + " and these FPN.EXTRA_CONV_LEVELS" * (fpn.RPN_MAX_LEVEL not in coarsest),
        )
    if has_box_head(config):
        _require(settings, {"FPN.MULTILEVEL_ROIS": (True,), "FPN.ROI_MAX_LEVEL": (2, 3, 4, 5)}, where)
        if config.RPN.RPN_ON and fpn.RPN_MIN_LEVEL != fpn.ROI_MIN_LEVEL:
            raise InputError("FPN.RPN_MIN_LEVEL and FPN.ROI_MIN_LEVEL must be equal.")
    if fpn.COARSEST_STRIDE % 32:
        raise InputError(f"FPN.COARSEST_STRIDE must be a multiple of 32, not {fpn.COARSEST_STRIDE}.")


def _require_heads(config: Config, settings: Settings) -> None:
    _require(settings, _BOX_HEAD)
    on_res5 = BOX_HEADS[config.FAST_RCNN.ROI_BOX_HEAD].is_res5
    if on_res5:
        if body_of(config).last_stage != 4:
            raise InputError(f"FAST_RCNN.ROI_BOX_HEAD {config.FAST_RCNN.ROI_BOX_HEAD} needs a conv4 MODEL.CONV_BODY.")
        _require(
            settings, {"FAST_RCNN.ROI_XFORM_RESOLUTION": (7, 14), "FAST_RCNN.CASCADE_IOUS": ((),)}, " with a res5 head"
        )
    if not config.MODEL.MASK_ON:
        return
    _require(settings, _MASK_HEAD)
    side = config.MRCNN.ROI_XFORM_RESOLUTION
    if MASK_HEADS[config.MRCNN.ROI_MASK_HEAD].is_res5:
        if not on_res5:
            raise InputError(f"MRCNN.ROI_MASK_HEAD {config.MRCNN.ROI_MASK_HEAD} needs a res5 FAST_RCNN.ROI_BOX_HEAD.")
        side = 7
    _require(settings, {"MRCNN.RESOLUTION": (2 * side,)}, " with this head and MRCNN.ROI_XFORM_RESOLUTION")


def _require_keypoint_head(config: Config, settings: Settings) -> None:
    options = config.KRCNN
    _require(settings, _KEYPOINT_HEAD)
    side = options.ROI_XFORM_RESOLUTION * (1 + options.USE_DECONV_OUTPUT) * max(1, options.UP_SCALE)
    _require(settings, {"KRCNN.HEATMAP_SIZE": (side,)}, " with these KRCNN.ROI_XFORM_RESOLUTION and upsamplings")
    if not options.NAMES:  # the data has yet to be read
        return
    count = options.NUM_KEYPOINTS
    if len(options.NAMES) != count or any(max(line) >= count for line in options.SKELETON):
        raise InputError(f"KRCNN.NAMES and KRCNN.SKELETON must be of the model's {count} keypoints.")
    if options.FLIP_IDX and not is_mirroring(options.FLIP_IDX, count):
        raise InputError(f"KRCNN.FLIP_IDX needs the place, from 0, of the twin of each of the {count} keypoints.")
    oks_sigmas(options.OKS_SIGMAS, options.NAMES)
    if config.TEST.KPS_AUG.ENABLED and not options.FLIP_IDX:
        flips = [f"TEST.KPS_AUG.{name}" for name in ("H_FLIP", "SCALE_H_FLIP", "ASPECT_RATIO_H_FLIP")]
        _require(settings, dict.fromkeys(flips, (False,)), " while KRCNN.FLIP_IDX is empty")


def _require_views(config: Config, settings: Settings) -> None:
    """Detectron refuses the same. Each view has its own proposals, unless they are stored, so none pair up."""
    if config.TEST.BBOX_AUG.ENABLED:
        _require(settings, {"TEST.BBOX_AUG.SCALE_SIZE_DEP": (False,)})
        heuristics = ("TEST.BBOX_AUG.SCORE_HEUR", "TEST.BBOX_AUG.COORD_HEUR")
        if not config.stored_proposals or any(settings[name] == "UNION" for name in heuristics):
            _require(settings, dict.fromkeys(heuristics, ("UNION",)), " with an RPN, or beside UNION")
    if config.TEST.MASK_AUG.ENABLED:
        _require(settings, {"TEST.MASK_AUG.SCALE_SIZE_DEP": (False,)})


def _require(settings: Settings, supported: Supported, where: str = "") -> None:
    lacking = [
        f"{name} {settings[name]!r} is not supported{where}. It must be {' or '.join(map(repr, values))}."
        for name, values in supported.items()
        if settings[name] not in values
    ]
    if lacking:
        raise InputError("\n".join(lacking))
