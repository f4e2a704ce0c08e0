"""Checks that involve several keys, and the refusal of what is not implemented."""

import re

from rcnn_cli.config.keys import Settings, flatten
from rcnn_cli.config.schema import Config
from rcnn_cli.messages import InputError

_BODY = re.compile(r"FPN\.add_fpn_ResNet(18|34|50|101|152)_conv5_body")

# Each table gives the values that its keys may have. Any other would change the result in a way that is not built.
_EVERYWHERE: dict[str, tuple[object, ...]] = {
    "MODEL.KEYPOINTS_ON": (False,),
    "TEST.BBOX_AUG.ENABLED": (False,),
    "TEST.MASK_AUG.ENABLED": (False,),
    "TEST.KPS_AUG.ENABLED": (False,),
}
_FOR_ANCHORS: dict[str, tuple[object, ...]] = {"RETINANET.RETINANET_ON": (False,), "RPN.RPN_ON": (True,)}
_FOR_A_MODEL: dict[str, tuple[object, ...]] = {
    "RETINANET.RETINANET_ON": (False,),
    "MODEL.MASK_ON": (False,),
    "MODEL.RPN_ONLY": (False,),
    "MODEL.FASTER_RCNN": (True,),
    "MODEL.TYPE": ("generalized_rcnn", "faster_rcnn", ""),
    "FPN.FPN_ON": (True,),
    "FPN.MULTILEVEL_RPN": (True,),
    "FPN.MULTILEVEL_ROIS": (True,),
    "FPN.EXTRA_CONV_LEVELS": (False,),
    "FPN.RPN_MAX_LEVEL": (2, 3, 4, 5, 6),
    "FPN.ROI_MAX_LEVEL": (2, 3, 4, 5),
    "RESNETS.RES5_DILATION": (1,),
    "FAST_RCNN.ROI_BOX_HEAD": ("fast_rcnn_heads.add_roi_2mlp_head", "head_builder.add_roi_2mlp_head"),
    "FAST_RCNN.ROI_XFORM_METHOD": ("RoIAlign",),
    "TEST.SOFT_NMS.ENABLED": (False,),
    "TEST.BBOX_VOTE.ENABLED": (False,),
    "EXPECTED_RESULTS": ((),),
}
_ASCENDING = [
    ("FPN.RPN_MIN_LEVEL", "FPN.RPN_MAX_LEVEL"),
    ("FPN.ROI_MIN_LEVEL", "FPN.ROI_MAX_LEVEL"),
    ("TRAIN.RPN_NEGATIVE_OVERLAP", "TRAIN.RPN_POSITIVE_OVERLAP"),
    ("TRAIN.BG_THRESH_LO", "TRAIN.BG_THRESH_HI"),
]


def check_consistency(config: Config) -> None:
    settings, solver = flatten(config), config.SOLVER
    _require(settings, _EVERYWHERE)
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
    if (config.GROUP_NORM.NUM_GROUPS > 0) == (config.GROUP_NORM.DIM_PER_GP > 0):
        raise InputError("One of GROUP_NORM.NUM_GROUPS and GROUP_NORM.DIM_PER_GP must be above 0, and the other -1.")


def require_anchors(config: Config) -> None:
    """Refuse a config whose anchors and their targets cannot be made."""
    _require(flatten(config), _FOR_ANCHORS)


def require_model(config: Config) -> None:
    """Refuse a config whose model cannot be built or run."""
    _require(flatten(config), _FOR_A_MODEL)
    if resnet_depth(config) < 50 and config.RESNETS.NUM_GROUPS > 1:
        raise InputError("RESNETS.NUM_GROUPS must be 1 for ResNet-18 and ResNet-34, which have no bottlenecks.")
    if config.FPN.RPN_MIN_LEVEL != config.FPN.ROI_MIN_LEVEL:
        raise InputError("FPN.RPN_MIN_LEVEL and FPN.ROI_MIN_LEVEL must be equal.")
    if config.FPN.COARSEST_STRIDE % 32:
        raise InputError(f"FPN.COARSEST_STRIDE must be a multiple of 32, not {config.FPN.COARSEST_STRIDE}.")


def resnet_depth(config: Config) -> int:
    body = _BODY.fullmatch(config.MODEL.CONV_BODY)
    if body is None:
        raise InputError(
            f"MODEL.CONV_BODY {config.MODEL.CONV_BODY!r} is not supported. "
            "Use FPN.add_fpn_ResNet50_conv5_body, with a depth of 18, 34, 50, 101 or 152."
        )
    return int(body[1])


def _require(settings: Settings, supported: dict[str, tuple[object, ...]]) -> None:
    lacking = [
        f"{name} {settings[name]!r} is not supported. It must be {' or '.join(map(repr, values))}."
        for name, values in supported.items()
        if settings[name] not in values
    ]
    if lacking:
        raise InputError("\n".join(lacking))
