"""The details in which Detectron, Detectron2 and torchvision compute different things from the same paper.

Weights trained under one set give wrong boxes under another. `MODEL.CONVENTIONS` picks a record, and leaf functions
read its fields. Only the code that reads and writes other tools' weights knows the three names.
"""

from typing import Literal

from msgspec import Struct

# What the RPN's summed losses are divided by: the anchors sampled in each image, those sampled in its whole group of
# images, or the number that was asked for.
Divisor = Literal["image", "group", "quota"]
AnchorRounding = Literal["at_stride", "corners", "none"]
Resize = Literal["one_scale", "floored", "eight_bit"]


class RetinaConventions(Struct, frozen=True, kw_only=True):
    anchors_by_size: bool  # as for the RPN, below
    whole_sizes: bool  # anchor sizes are truncated to whole pixels
    p6_from_pyramid: bool  # P6 is made from P5; otherwise from res5
    resets_weak_matches: bool  # an object's best anchor is background if under the negative threshold, yet is counted
    extra_count: int  # added to each image's number of positives
    divisor: Literal["image", "group"]
    coarsest_unfiltered: bool  # the score threshold does not apply to the coarsest level
    clips_before_nms: bool  # detections are cut to the image before NMS; otherwise after it


class KeypointConventions(Struct, frozen=True, kw_only=True):
    whole: bool  # a labelled point is truncated to whole pixels
    shift: float  # added to a labelled point, and taken from a found one
    fading_edges: bool  # a heatmap is upsampled as if zeros lay around it; otherwise as if its edge went on
    found_in_input_pixels: bool  # a found point lies on the resized image's grid; otherwise on the original's


class Conventions(Struct, frozen=True, kw_only=True):
    # Detectron's corners are inclusive, so its widths are x2 - x1 + 1. Boxes here are half-open under all conventions;
    # `offset` is what to take from x2 and y2 for the few operations that do not commute with that shift.
    offset: int
    needs_area: bool  # an object whose `area` field is not positive is left out of training
    resize: Resize  # see data/loading/transforms.py

    anchor_rounding: AnchorRounding
    anchors_by_size: bool  # within a cell the ratio varies fastest; otherwise the size does
    anchor_centre: float  # in strides from the cell's corner
    stride_from_map: bool  # anchors are spaced by canvas // map size, which can fall short of the level's stride
    square_field: bool  # targets are made on a square that holds any image, and cropped to the feature map

    rpn_beta: float  # where smooth L1 turns from quadratic to linear
    box_beta: float
    objectness_divisor: Divisor
    single_level_divisor: Divisor  # the same, where there is no pyramid
    rpn_box_divisor: Divisor

    smallest_proposal: float
    smallest_detection: float
    suppress_at_threshold: bool  # NMS suppresses at IoU >= threshold; otherwise only above it
    shared_proposals: bool  # TRAIN.RPN_POST_NMS_TOP_N is for two images together
    test_in_padding: bool  # at test time, proposals are clipped to the canvas and not to the image
    aligned_pooling: bool  # RoIAlign shifts by half a cell

    masks_by_outline: bool  # an RoI learns the mask whose extent it overlaps most; otherwise that of its own object
    paste_on_pixels: bool  # a predicted mask is stretched between whole pixels; otherwise sampled where it lies
    keypoints: KeypointConventions
    retina: RetinaConventions

    torch_head_init: bool  # the box head starts as torch.nn.Linear does
    bias_rate: float  # multiples of the learning rate and of the weight decay that biases get
    bias_decay: float

    defaults: dict[str, object]  # keys whose default is not Detectron's; a config file can still set them


RGB_MEANS = (123.675, 116.28, 103.53)  # ImageNet's
RGB_STDS = (58.395, 57.12, 57.375)
IMAGENET_RGB: dict[str, object] = {
    "PIXEL_ORDER": "RGB",
    "PIXEL_MEANS": RGB_MEANS,
    "PIXEL_STDS": RGB_STDS,
    "RESNETS.STRIDE_1X1": False,
}

_TORCH_DEFAULTS: dict[str, object] = {
    "TRAIN.RPN_STRADDLE_THRESH": -1,
    "RETINANET.BBOX_REG_BETA": 0.0,
    "SOLVER.SCALE_MOMENTUM_THRESHOLD": 1.0,  # torch.optim.SGD's velocity follows every change of the rate
}

CONVENTIONS = {
    "detectron": Conventions(
        offset=1,
        needs_area=True,
        resize="one_scale",
        anchor_rounding="at_stride",
        anchors_by_size=False,
        anchor_centre=0.5,
        stride_from_map=False,
        square_field=True,
        rpn_beta=1 / 9,
        box_beta=1.0,
        objectness_divisor="quota",
        single_level_divisor="group",
        rpn_box_divisor="image",
        smallest_proposal=1.0,
        smallest_detection=float("-inf"),
        suppress_at_threshold=True,
        shared_proposals=True,
        test_in_padding=True,
        aligned_pooling=False,
        masks_by_outline=True,
        paste_on_pixels=True,
        keypoints=KeypointConventions(whole=True, shift=0, fading_edges=True, found_in_input_pixels=False),
        retina=RetinaConventions(
            anchors_by_size=True,
            whole_sizes=False,
            p6_from_pyramid=False,
            resets_weak_matches=True,
            extra_count=1,
            divisor="group",
            coarsest_unfiltered=True,
            clips_before_nms=True,
        ),
        torch_head_init=False,
        bias_rate=2.0,
        bias_decay=0.0,
        defaults={},
    ),
    "detectron2": Conventions(
        offset=0,
        needs_area=False,
        resize="eight_bit",
        anchor_rounding="none",
        anchors_by_size=True,
        anchor_centre=0.0,
        stride_from_map=False,
        square_field=False,
        rpn_beta=0.0,
        box_beta=0.0,
        objectness_divisor="quota",
        single_level_divisor="quota",
        rpn_box_divisor="quota",
        smallest_proposal=1e-9,
        smallest_detection=1e-9,
        suppress_at_threshold=False,
        shared_proposals=False,
        test_in_padding=False,
        aligned_pooling=True,
        masks_by_outline=False,
        paste_on_pixels=False,
        keypoints=KeypointConventions(whole=False, shift=0.5, fading_edges=False, found_in_input_pixels=True),
        retina=RetinaConventions(
            anchors_by_size=True,
            whole_sizes=False,
            p6_from_pyramid=False,
            resets_weak_matches=False,
            extra_count=0,
            divisor="group",
            coarsest_unfiltered=False,
            clips_before_nms=False,
        ),
        torch_head_init=False,
        bias_rate=1.0,
        bias_decay=1.0,
        defaults={
            **_TORCH_DEFAULTS,
            "PIXEL_MEANS": RGB_MEANS[::-1],
            "TRAIN.RPN_POST_NMS_TOP_N": 1000,
            "SOLVER.WARM_UP_ITERS": 1000,
            "SOLVER.WARM_UP_FACTOR": 0.001,
        },
    ),
    "torchvision": Conventions(
        offset=0,
        needs_area=False,
        resize="floored",
        anchor_rounding="corners",
        anchors_by_size=False,
        anchor_centre=0.0,
        stride_from_map=True,
        square_field=False,
        rpn_beta=1 / 9,
        box_beta=1 / 9,
        objectness_divisor="group",
        single_level_divisor="group",
        rpn_box_divisor="group",
        smallest_proposal=1e-3,
        smallest_detection=1e-2,
        suppress_at_threshold=False,
        shared_proposals=False,
        test_in_padding=False,
        aligned_pooling=False,
        masks_by_outline=False,
        paste_on_pixels=True,
        keypoints=KeypointConventions(whole=False, shift=0, fading_edges=False, found_in_input_pixels=True),
        retina=RetinaConventions(
            anchors_by_size=False,
            whole_sizes=True,
            p6_from_pyramid=True,
            resets_weak_matches=False,
            extra_count=0,
            divisor="image",
            coarsest_unfiltered=False,
            clips_before_nms=True,
        ),
        torch_head_init=True,
        bias_rate=1.0,
        bias_decay=1.0,
        defaults={**_TORCH_DEFAULTS, **IMAGENET_RGB},
    ),
}
