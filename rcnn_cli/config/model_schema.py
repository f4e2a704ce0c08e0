"""The config sections that describe the network."""

from typing import Annotated, Literal

from msgspec import Meta

from rcnn_cli.config.fields import (
    Channels,
    Count,
    Few,
    FewOrNone,
    Fraction,
    Natural,
    NonNegative,
    Overlap,
    Pixels,
    Positive,
    Positives,
    Section,
    about,
)

Level = Annotated[int, Meta(ge=2, le=7)]


class ModelConfig(Section, frozen=True):
    CONVENTIONS: Annotated[
        Literal["detectron", "detectron2", "torchvision"], about("Whose anchors, box widths, losses and resize to use.")
    ] = "detectron"
    CONV_BODY: Annotated[
        str,
        about(
            "`FPN.add_fpn_ResNet50_conv5_body`, or without a pyramid `ResNet.add_ResNet50_conv4_body` or "
            "`..._conv5_body`. "
            "The depth may be 18, 34, 50, 101 or 152. Or `timm/NAME`, or `python` for one that is passed to `train`."
        ),
    ] = ""
    FASTER_RCNN: Annotated[bool, about("Train the RPN and the box head together.")] = False
    RPN_ONLY: Annotated[bool, about("Train the RPN alone. With neither of these, the model is Fast R-CNN.")] = False
    MASK_ON: Annotated[bool, about("Add a mask head.")] = False
    KEYPOINTS_ON: Annotated[bool, about("Add a keypoint head.")] = False
    NUM_CLASSES: Annotated[int, about("Classes, background included. The data decides it.")] = -1
    BBOX_REG_WEIGHTS: Annotated[
        tuple[Positive, Positive, Positive, Positive], about("Factors on the box head's x, y, width and height deltas.")
    ] = (10.0, 10.0, 5.0, 5.0)
    CLS_AGNOSTIC_BBOX_REG: Annotated[bool, about("Predict one box for all classes.")] = False


class ResNetConfig(Section, frozen=True):
    STRIDE_1X1: Annotated[bool, about("A bottleneck strides in its first 1x1 convolution. The weights decide.")] = True
    NUM_GROUPS: Annotated[Few, about("Groups of a bottleneck's 3x3 convolution; above 1 makes a ResNeXt.")] = 1
    WIDTH_PER_GROUP: Annotated[Channels, about("Channels a group in res2. In ResNet-18 and 34, the stem's too.")] = 64
    STEM_FUNC: Annotated[Literal["basic_bn_stem", "basic_gn_stem"], about("Frozen norm or GroupNorm in the stem.")] = (
        "basic_bn_stem"
    )
    TRANS_FUNC: Annotated[
        Literal["bottleneck_transformation", "bottleneck_gn_transformation"], about("The same, in the blocks.")
    ] = "bottleneck_transformation"
    SHORTCUT_FUNC: Annotated[Literal["basic_bn_shortcut", "basic_gn_shortcut"], about("The same, in shortcuts.")] = (
        "basic_bn_shortcut"
    )
    RES5_DILATION: Annotated[Few, about("Above 1, the body's res5 dilates by this and does not stride.")] = 1
    NORM_EPSILON: Annotated[float, about("What imported batch norms add to the variance; -1 for their source's.")] = -1


class GroupNormConfig(Section, frozen=True):
    NUM_GROUPS: Annotated[int, about("Groups of channels; -1 to go by `DIM_PER_GP`.")] = 32
    DIM_PER_GP: Annotated[int, about("Channels a group; -1 to go by `NUM_GROUPS`.")] = -1
    EPSILON: Annotated[Positive, about("Added to the variance.")] = 1e-5


class FpnConfig(Section, frozen=True):
    FPN_ON: Annotated[bool, about("Build a feature pyramid.")] = False
    MULTILEVEL_RPN: Annotated[bool, about("Put anchors on every level.")] = False
    MULTILEVEL_ROIS: Annotated[bool, about("Pool each RoI from the level that suits its size.")] = False
    DIM: Annotated[Channels, about("Channels of every level.")] = 256
    USE_GN: Annotated[bool, about("Follow each of the pyramid's convolutions with GroupNorm.")] = False
    ZERO_INIT_LATERAL: Annotated[bool, about("Start the laterals below the top one at zero.")] = False
    COARSEST_STRIDE: Annotated[Pixels, about("Images are padded to a multiple of this.")] = 32
    RPN_MIN_LEVEL: Annotated[Level, about("Finest level with anchors. Level `l` has a stride of `2 ** l`.")] = 2
    RPN_MAX_LEVEL: Annotated[Level, about("Coarsest level with anchors.")] = 6
    RPN_ANCHOR_START_SIZE: Annotated[Positive, about("Anchor side on the finest level; it doubles each level.")] = 32
    RPN_ASPECT_RATIOS: Annotated[Positives, about("Height over width of a cell's anchors.")] = (0.5, 1, 2)
    ROI_MIN_LEVEL: Annotated[Level, about("Finest level to pool from.")] = 2
    ROI_MAX_LEVEL: Annotated[Level, about("Coarsest level to pool from.")] = 5
    ROI_CANONICAL_SCALE: Annotated[Positive, about("An RoI of this side goes to `ROI_CANONICAL_LEVEL`.")] = 224
    ROI_CANONICAL_LEVEL: Annotated[Level, about("See `ROI_CANONICAL_SCALE`.")] = 4
    DETAIL_DIM: Annotated[
        int,
        Meta(ge=0, le=4096),
        about("If not 0, a ViT's pyramid also reads the pixels, by convolutions that start with this many channels."),
    ] = 0
    DEEP_MAPS: Annotated[int, Meta(ge=1, le=4), about("How many of a ViT's last quarters its pyramid reads.")] = 1
    EXTRA_CONV_LEVELS: Annotated[bool, about("Make the levels above P5 by strided convolutions.")] = False


class RpnConfig(Section, frozen=True):
    STRIDE: Annotated[Pixels, about("Spacing of anchors when there is no pyramid.")] = 16
    SIZES: Annotated[Positives, about("Anchor sides when there is no pyramid.")] = (64, 128, 256, 512)
    ASPECT_RATIOS: Annotated[Positives, about("The anchors' height over their width.")] = (0.5, 1, 2)
    RPN_ON: Annotated[bool, about("The model has an RPN. `MODEL.FASTER_RCNN` and `MODEL.RPN_ONLY` set it.")] = False


class BoxHeadConfig(Section, frozen=True):
    ROI_BOX_HEAD: Annotated[
        str,
        about(
            "`fast_rcnn_heads.add_roi_2mlp_head`, `fast_rcnn_heads.add_roi_Xconv1fc_head` (or `_gn_head`), "
            "or `ResNet.add_ResNet_roi_conv5_head`."
        ),
    ] = ""
    MLP_HEAD_DIM: Annotated[Channels, about("Width of the fully connected layers.")] = 1024
    ROI_XFORM_METHOD: Annotated[str, about("Only `RoIAlign` is supported.")] = "RoIPoolF"
    ROI_XFORM_RESOLUTION: Annotated[Few, about("Bins along each side of a pooled RoI.")] = 14
    ROI_XFORM_SAMPLING_RATIO: Annotated[FewOrNone, about("Samples along each side of a bin; 0 for one a cell.")] = 0
    CONV_HEAD_DIM: Annotated[Channels, about("Channels of an `Xconv1fc` head's convolutions.")] = 256
    NUM_STACKED_CONVS: Annotated[Few, about("Convolutions in an `Xconv1fc` head.")] = 4
    CASCADE_IOUS: Annotated[
        tuple[Overlap, ...],
        Meta(max_length=8),
        about("Cascade R-CNN: a further stage for each of these, which is the least IoU of its foreground."),
    ] = ()
    CASCADE_SHARES_HEAD: Annotated[bool, about("The stages are one head, run again on its own boxes.")] = False


class MaskHeadConfig(Section, frozen=True):
    ROI_MASK_HEAD: Annotated[
        str, about("`mask_rcnn_heads.mask_rcnn_fcn_head_` and `v1up4convs`, `v1up4convs_gn`, `v1up` or `v0upshare`.")
    ] = ""
    RESOLUTION: Annotated[
        Count, about("Cells along each side of a mask: twice what the head's convolutions put out.")
    ] = 14
    ROI_XFORM_METHOD: Annotated[str, about("Only `RoIAlign` is supported.")] = "RoIAlign"
    ROI_XFORM_RESOLUTION: Annotated[Few, about("Bins along each side of a pooled RoI.")] = 7
    ROI_XFORM_SAMPLING_RATIO: Annotated[FewOrNone, about("Samples along each side of a bin; 0 for one a cell.")] = 0
    DIM_REDUCED: Annotated[Channels, about("Channels of the head.")] = 256
    CONV_HEAD_DIM: Annotated[
        int,
        Meta(ge=0, le=16384),
        about("Channels of the head's convolutions, if they differ from the upsampling's `DIM_REDUCED`."),
    ] = 0
    DILATION: Annotated[Few, about("Dilation of the head's convolutions.")] = 2
    CONV_INIT: Annotated[Literal["GaussianFill", "MSRAFill"], about("Initial weights.")] = "GaussianFill"
    CLS_SPECIFIC_MASK: Annotated[bool, about("Predict a mask for each class.")] = True
    THRESH_BINARIZE: Annotated[Fraction, about("A pixel above this probability belongs to the mask.")] = 0.5
    WEIGHT_LOSS_MASK: Annotated[NonNegative, about("Factor on the mask loss.")] = 1.0


class KeypointHeadConfig(Section, frozen=True):
    ROI_KEYPOINTS_HEAD: Annotated[str, about("`keypoint_rcnn_heads.add_roi_pose_head_v1convX`.")] = ""
    NUM_KEYPOINTS: Annotated[int, Meta(ge=-1, le=1024), about("Points an object. The data decides it.")] = -1
    NAMES: Annotated[tuple[str, ...], about("The points' names. The data decides them.")] = ()
    FLIP_IDX: Annotated[
        tuple[Natural, ...], about("The index of each point's twin in a mirror. If empty, the data decides.")
    ] = ()
    SKELETON: Annotated[tuple[tuple[Natural, Natural], ...], about("Pairs of points to join in drawings.")] = ()
    OKS_SIGMAS: Annotated[
        tuple[Positive, ...],
        about("How far a point may be off, for each or for all. If empty, COCO's for its 17, and otherwise 0.067."),
    ] = ()
    ROI_XFORM_METHOD: Annotated[str, about("Only `RoIAlign` is supported.")] = "RoIAlign"
    ROI_XFORM_RESOLUTION: Annotated[Few, about("Bins along each side of a pooled RoI.")] = 7
    ROI_XFORM_SAMPLING_RATIO: Annotated[FewOrNone, about("Samples along each side of a bin; 0 for one a cell.")] = 0
    NUM_STACKED_CONVS: Annotated[Few, about("Convolutions of the head.")] = 8
    CONV_HEAD_DIM: Annotated[Channels, about("Channels of the head's convolutions.")] = 256
    CONV_HEAD_KERNEL: Annotated[Literal[1, 3, 5, 7], about("Kernel size of the head's convolutions.")] = 3
    CONV_INIT: Annotated[Literal["GaussianFill", "MSRAFill"], about("Initial weights.")] = "GaussianFill"
    USE_DECONV_OUTPUT: Annotated[bool, about("The last layer doubles the map's sides.")] = False
    UP_SCALE: Annotated[int, Meta(le=16), about("Above 1, the map is then enlarged bilinearly by this.")] = -1
    HEATMAP_SIZE: Annotated[int, Meta(le=512), about("Cells along each side of the final heatmap.")] = -1
    INFERENCE_MIN_SIZE: Annotated[Natural, about("A map is searched at the size of its box, or at least this.")] = 0
    ROIS_PER_IM: Annotated[Natural, about("RoIs that the head learns from; 0 for the box head's foreground.")] = 0
    LOSS_WEIGHT: Annotated[NonNegative, about("Factor on the keypoint loss.")] = 1.0
    NORMALIZE_BY_VISIBLE_KEYPOINTS: Annotated[
        bool, about("Divide the loss by the labelled points, and not by the most that there could be.")
    ] = True
    MIN_KEYPOINT_COUNT_FOR_VALID_MINIBATCH: Annotated[
        Natural, about("A group whose RoIs hold no more points than this learns none.")
    ] = 20


class RetinaNetConfig(Section, frozen=True):
    RETINANET_ON: Annotated[bool, about("Detect in one stage, straight from the anchors.")] = False
    ANCHOR_SCALE: Annotated[Positive, about("Side of a level's smallest anchor, in strides.")] = 4
    SCALES_PER_OCTAVE: Annotated[int, Meta(ge=1, le=16), about("Anchor sizes a level.")] = 3
    ASPECT_RATIOS: Annotated[Positives, about("The anchors' height over their width.")] = (0.5, 1.0, 2.0)
    POSITIVE_OVERLAP: Annotated[Overlap, about("An anchor with at least this IoU is positive.")] = 0.5
    NEGATIVE_OVERLAP: Annotated[Fraction, about("An anchor with less than this IoU is background.")] = 0.4
    NUM_CONVS: Annotated[FewOrNone, about("Convolutions in each tower.")] = 4
    TOWER_INIT: Annotated[
        Literal["GaussianFill", "MSRAFill"],
        about("The towers' initial weights. The paper's Gaussian all but mutes them."),
    ] = "GaussianFill"
    SHARE_CLS_BBOX_TOWER: Annotated[bool, about("Predict classes and boxes from one tower.")] = False
    CLASS_SPECIFIC_BBOX: Annotated[bool, about("Predict a box for each class.")] = False
    PRIOR_PROB: Annotated[float, Meta(gt=0, lt=1), about("The score that every class starts at.")] = 0.01
    LOSS_ALPHA: Annotated[Fraction, about("Weight of the true class in the focal loss.")] = 0.25
    LOSS_GAMMA: Annotated[NonNegative, about("How much the focal loss discounts easy examples.")] = 2.0
    BBOX_REG_BETA: Annotated[NonNegative, about("Where the box loss turns from quadratic to linear.")] = 0.11
    BBOX_REG_WEIGHT: Annotated[NonNegative, about("Factor on the box loss.")] = 1.0
    INFERENCE_TH: Annotated[Fraction, about("Keep detections that score above this.")] = 0.05
    PRE_NMS_TOP_N: Annotated[Count, about("Detections kept a level before NMS.")] = 1000
