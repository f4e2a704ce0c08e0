"""The architecture settings that a training config inherits when its starting weights are a whole detector."""

from rcnn_cli.config.architectures import body_of, has_box_head
from rcnn_cli.config.keys import KEYS, Settings, flatten
from rcnn_cli.config.merge import Request, build
from rcnn_cli.config.parse import RECIPES, read_layers
from rcnn_cli.config.schema import Config
from rcnn_cli.weights.convert.infer_config import body_settings
from rcnn_cli.weights.types import NETWORK_SECTIONS, OUTPUT_KEYS, PREPROCESSING_KEYS, Weights

# Keys in the network's sections that only affect inference.
OF_TESTING = (
    *("RETINANET.INFERENCE_TH", "RETINANET.PRE_NMS_TOP_N", "MRCNN.THRESH_BINARIZE"),
    *("KRCNN.OKS_SIGMAS", "KRCNN.INFERENCE_MIN_SIZE"),
)
OPTIONAL_HEADS = {"MRCNN.": "MODEL.MASK_ON", "KRCNN.": "MODEL.KEYPOINTS_ON"}  # each one's section, and its switch
OF_SKELETON = ("KRCNN.NUM_KEYPOINTS", "KRCNN.NAMES", "KRCNN.FLIP_IDX", "KRCNN.SKELETON")
# Keys that say which kind of detector it is.
KIND = ("MODEL.CONV_BODY", "MODEL.FASTER_RCNN", "MODEL.RPN_ONLY", "RETINANET.RETINANET_ON")
_DECIDED_ELSEWHERE = (
    *(*PREPROCESSING_KEYS, *OUTPUT_KEYS, "MODEL.NUM_CLASSES", "RESNETS.NORM_EPSILON"),
    *(*OF_SKELETON, "KRCNN.ROIS_PER_IM", "KRCNN.MIN_KEYPOINT_COUNT_FOR_VALID_MINIBATCH"),
)
_WIDTHS = (
    "FPN.DIM",
    "FAST_RCNN.MLP_HEAD_DIM",
    "FAST_RCNN.CONV_HEAD_DIM",
    "MRCNN.DIM_REDUCED",
    "MRCNN.CONV_HEAD_DIM",
    "KRCNN.CONV_HEAD_DIM",
)
_OF_BODY = ("MODEL.CONV_BODY", "RESNETS.", "FPN.DETAIL_DIM", "FPN.DEEP_MAPS")
_HEADS_ASIDE = dict.fromkeys(OPTIONAL_HEADS.values(), False) | {
    name: key.default for name, key in KEYS.items() if name.startswith("KRCNN.")
}


def is_of_network(name: str) -> bool:
    return name.startswith(NETWORK_SECTIONS) and name not in OF_TESTING


def inherited_settings(weights: Weights, request: Request) -> Settings:
    """Return the architecture settings that `weights` contribute: all of them, unless the user has chosen a network.

    In that case only the layer widths are inherited, since no other widths would fit the tensors. A body of timm's
    is no such choice: it always goes with its weights.
    """
    if weights.origin == "timm":  # these name their body themselves
        return {}
    is_chosen = _chooses_network(request)
    keeps_body = is_chosen and not body_of(request.build()).timm_name
    if not weights.is_detector:
        return {} if keeps_body else body_settings(weights.tensors)
    own = build(*weights.config)
    settings = {name: value for name, value in _architecture(own).items() if not name.startswith(_lacking(own))}
    if is_chosen:
        inherited = _WIDTHS + (() if keeps_body else _OF_BODY)
        return {name: value for name, value in settings.items() if name.startswith(inherited)}
    for switch in OPTIONAL_HEADS.values():
        if weights.origin != "rcnn" or not settings[switch]:  # a published Mask R-CNN is a common start for boxes alone
            del settings[switch]
    return settings


def _architecture(config: Config) -> Settings:
    return {
        name: value for name, value in flatten(config).items() if is_of_network(name) and name not in _DECIDED_ELSEWHERE
    }


def _lacking(config: Config) -> tuple[str, ...]:
    """Return the key prefixes of the heads that the model does not have. Its values for those keys mean nothing."""
    has = {"FAST_RCNN.": has_box_head(config), "MRCNN.": config.MODEL.MASK_ON, "KRCNN.": config.MODEL.KEYPOINTS_ON}
    return tuple(section for section, is_there in has.items() if not is_there)


def _chooses_network(request: Request) -> bool:
    """Return True if the config files describe another network than a recipe's own, or the command line picks one.

    `MODEL.MASK_ON` alone does not count, and nor does anything of the keypoint head, which stored configs may lack.
    """
    given, *of_recipes = (
        _architecture(build(*layers, _HEADS_ASIDE)) for layers in (request.files, *map(read_layers, RECIPES))
    )
    return given not in of_recipes or any(name in request.cli_overrides for name in KIND)
