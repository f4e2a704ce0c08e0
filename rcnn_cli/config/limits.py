"""Raising the limits on proposals, RoIs and detections to what crowded images need. See `FIT_LIMITS`."""

import math
from collections.abc import Sequence

from rcnn_cli.config.architectures import has_box_head, images_sharing_proposals
from rcnn_cli.config.keys import Settings, flatten
from rcnn_cli.config.schema import Config

# Detections and proposals needed per object. The first leaves room for false positives, and for images more crowded
# than any in training. NMS leaves a few proposals on each object, out of the several anchors that match it.
_DETECTIONS = 1.5
_AFTER_NMS = 4
_BEFORE_NMS = 8
_MOST_CANDIDATES = 12_000  # Detectron's own default; the memory of NMS grows as the square of it
_MOST_SAMPLED = 2048  # anchors or RoIs per image; over many epochs, every object is still sampled
_USUAL_SHARE = 0.95  # training is sized for this share of the images, so that one odd image does not slow every step


def raised_limits(config: Config, object_counts: Sequence[int]) -> Settings:
    """Return a sufficient value for each limit that is too low for images with these numbers of objects."""
    counts = sorted(count for count in object_counts if count) or [0]
    most, usual = counts[-1], counts[math.ceil(_USUAL_SHARE * len(counts)) - 1]
    needed = {"TEST.DETECTIONS_PER_IM": math.ceil(_DETECTIONS * most)} | _candidates(config, most, usual)
    settings = flatten(config)
    return {name: value for name, value in (needed | _samples(config, usual)).items() if 0 < settings[name] < value}


def _candidates(config: Config, most: int, usual: int) -> Settings:
    needed = {}
    if config.RETINANET.RETINANET_ON:
        needed = {"RETINANET.PRE_NMS_TOP_N": _BEFORE_NMS * most}
    elif config.RPN.RPN_ON:
        needed = {
            "TEST.RPN_PRE_NMS_TOP_N": _BEFORE_NMS * most,
            "TEST.RPN_POST_NMS_TOP_N": _AFTER_NMS * most,
            "TRAIN.RPN_PRE_NMS_TOP_N": _BEFORE_NMS * usual,
            "TRAIN.RPN_POST_NMS_TOP_N": _AFTER_NMS * usual * images_sharing_proposals(config),
        }
    return {name: min(value, _MOST_CANDIDATES) for name, value in needed.items()}


def _samples(config: Config, objects: int) -> Settings:
    """Return the anchor and RoI sample sizes whose foreground fraction has room for one sample per object."""
    shares = {
        "TRAIN.RPN_BATCH_SIZE_PER_IM": config.TRAIN.RPN_FG_FRACTION * config.RPN.RPN_ON,
        "TRAIN.BATCH_SIZE_PER_IM": config.TRAIN.FG_FRACTION * has_box_head(config),
    }
    return {name: math.ceil(min(objects / share, _MOST_SAMPLED)) for name, share in shares.items() if share}
