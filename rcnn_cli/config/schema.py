"""Every config key, with its type, range, meaning and default. Names and defaults are Detectron's where it has them."""

import math
from typing import Annotated, Literal

from msgspec import Meta

from rcnn_cli.config import unread
from rcnn_cli.config.conventions import CONVENTIONS, Conventions
from rcnn_cli.config.fields import (
    Count,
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

Exif = Literal["auto", "displayed", "stored", "stretched"]
Level = Annotated[int, Meta(ge=2, le=7)]


class Model(Section, frozen=True):
    CONVENTIONS: Annotated[
        Literal["detectron", "detectron2", "torchvision"], about("Whose anchors, box widths, losses and resize to use.")
    ] = "detectron"
    CONV_BODY: Annotated[str, about("`FPN.add_fpn_ResNet50_conv5_body`, with a depth of 18, 34, 50, 101 or 152.")] = ""
    FASTER_RCNN: Annotated[bool, about("Train the RPN and the box head together.")] = False
    NUM_CLASSES: Annotated[int, about("Classes, background included. The data decides it.")] = -1
    BBOX_REG_WEIGHTS: Annotated[
        tuple[Positive, Positive, Positive, Positive], about("Factors on the box head's x, y, width and height deltas.")
    ] = (10.0, 10.0, 5.0, 5.0)
    CLS_AGNOSTIC_BBOX_REG: Annotated[bool, about("Predict one box for all classes.")] = False
    TYPE: str = ""
    RPN_ONLY: bool = False
    MASK_ON: bool = False
    KEYPOINTS_ON: bool = False
    EXECUTION_TYPE: str = "dag"


class ResNets(Section, frozen=True):
    STRIDE_1X1: Annotated[bool, about("A bottleneck strides in its first 1x1 convolution. The weights decide.")] = True
    NUM_GROUPS: Annotated[Count, about("Groups of a bottleneck's 3x3 convolution; above 1 makes a ResNeXt.")] = 1
    WIDTH_PER_GROUP: Annotated[Count, about("Channels a group in res2. In ResNet-18 and 34, the stem's too.")] = 64
    STEM_FUNC: Annotated[Literal["basic_bn_stem", "basic_gn_stem"], about("Frozen norm or GroupNorm in the stem.")] = (
        "basic_bn_stem"
    )
    TRANS_FUNC: Annotated[
        Literal["bottleneck_transformation", "bottleneck_gn_transformation"], about("The same, in the blocks.")
    ] = "bottleneck_transformation"
    SHORTCUT_FUNC: Annotated[Literal["basic_bn_shortcut", "basic_gn_shortcut"], about("The same, in shortcuts.")] = (
        "basic_bn_shortcut"
    )
    RES5_DILATION: int = 1


class GroupNorm(Section, frozen=True):
    NUM_GROUPS: Annotated[int, about("Groups of channels; -1 to go by `DIM_PER_GP`.")] = 32
    DIM_PER_GP: Annotated[int, about("Channels a group; -1 to go by `NUM_GROUPS`.")] = -1
    EPSILON: Annotated[Positive, about("Added to the variance.")] = 1e-5


class Fpn(Section, frozen=True):
    FPN_ON: Annotated[bool, about("Build a feature pyramid.")] = False
    MULTILEVEL_RPN: Annotated[bool, about("Put anchors on every level.")] = False
    MULTILEVEL_ROIS: Annotated[bool, about("Pool each RoI from the level that suits its size.")] = False
    DIM: Annotated[Count, about("Channels of every level.")] = 256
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
    EXTRA_CONV_LEVELS: bool = False


class Rpn(Section, frozen=True):
    STRIDE: Annotated[Pixels, about("Spacing of anchors when there is no pyramid.")] = 16
    SIZES: Annotated[Positives, about("Anchor sides when there is no pyramid.")] = (64, 128, 256, 512)
    ASPECT_RATIOS: Annotated[Positives, about("Their height over width.")] = (0.5, 1, 2)
    RPN_ON: bool = False


class FastRcnn(Section, frozen=True):
    ROI_BOX_HEAD: Annotated[str, about("`fast_rcnn_heads.add_roi_2mlp_head`: two fully connected layers.")] = ""
    MLP_HEAD_DIM: Annotated[Count, about("Width of those layers.")] = 1024
    ROI_XFORM_METHOD: Annotated[str, about("`RoIAlign`.")] = "RoIPoolF"
    ROI_XFORM_RESOLUTION: Annotated[Count, about("Bins along each side of a pooled RoI.")] = 14
    ROI_XFORM_SAMPLING_RATIO: Annotated[Natural, about("Samples along each side of a bin; 0 for one a cell.")] = 0
    CONV_HEAD_DIM: int = 256
    NUM_STACKED_CONVS: int = 4


class Train(Section, frozen=True):
    DATASETS: Annotated[tuple[str, ...], about("Folders, json files or catalogue names, trained on as one.")] = ()
    WEIGHTS: Annotated[str, about("ImageNet weights: a path, a URL or `hf://OWNER/MODEL`. Empty for none.")] = ""
    FREEZE_AT: Annotated[int, Meta(ge=0, le=5), about("Keep the stem (1) and stages up to this one fixed.")] = 2
    FREEZE_CONV_BODY: Annotated[bool, about("Keep the whole body and pyramid fixed.")] = False
    SNAPSHOT_ITERS: Annotated[Count, about("Save the state to resume from every this many over `NUM_GPUS`.")] = 80000

    IMS_PER_BATCH: Annotated[Count, about("Images a group. Losses are normalised within a group.")] = 2
    SCALES: Annotated[tuple[Pixels, ...], Meta(min_length=1), about("Shorter sides; each image draws one.")] = (600,)
    MAX_SIZE: Annotated[Pixels, about("Cap on the longer side.")] = 1000
    USE_FLIPPED: Annotated[bool, about("Also train on each image's mirror.")] = True
    ASPECT_GROUPING: Annotated[bool, about("Batch images of like shape, which saves padding.")] = True
    KEEP_EMPTY: Annotated[bool, about("Keep images with no boxes, as examples of background.")] = False
    GT_MIN_AREA: Annotated[float, about("Leave out objects whose `area` is under this.")] = -1

    RPN_POSITIVE_OVERLAP: Annotated[Overlap, about("An anchor with at least this IoU is positive.")] = 0.7
    RPN_NEGATIVE_OVERLAP: Annotated[Fraction, about("An anchor with less than this IoU is negative.")] = 0.3
    RPN_STRADDLE_THRESH: Annotated[float, about("Ignore anchors this far past the border; -1 uses them all.")] = 0
    RPN_BATCH_SIZE_PER_IM: Annotated[Count, about("Anchors sampled an image.")] = 256
    RPN_FG_FRACTION: Annotated[Fraction, about("At most this share of them is positive.")] = 0.5
    RPN_PRE_NMS_TOP_N: Annotated[int, about("Proposals kept a level before NMS; 0 for all.")] = 12000
    RPN_POST_NMS_TOP_N: Annotated[Count, about("Proposals kept after NMS; for two images under `detectron`.")] = 2000
    RPN_NMS_THRESH: Annotated[Overlap, about("IoU at which a proposal suppresses another.")] = 0.7
    RPN_MIN_SIZE: Annotated[NonNegative, about("Smallest side of a proposal, in the picture's own pixels.")] = 0

    BATCH_SIZE_PER_IM: Annotated[Count, about("RoIs sampled an image.")] = 64
    FG_FRACTION: Annotated[Fraction, about("At most this share of them is foreground.")] = 0.25
    FG_THRESH: Annotated[Overlap, about("An RoI with at least this IoU is foreground.")] = 0.5
    BG_THRESH_HI: Annotated[Fraction, about("An RoI with less than this IoU is background...")] = 0.5
    BG_THRESH_LO: Annotated[Fraction, about("...if it has at least this.")] = 0.0
    BBOX_THRESH: Annotated[Overlap, about("An RoI with at least this IoU learns its object's box.")] = 0.5

    AUTO_RESUME: bool = True
    COPY_WEIGHTS: bool = False
    CROWD_FILTER_THRESH: float = 0.7
    GENERATE_PROPOSALS_ON_GPU: bool = False
    PROPOSAL_FILES: tuple[str, ...] = ()


class Test(Section, frozen=True):
    DATASETS: Annotated[tuple[str, ...], about("Validation data. Empty holds out a tenth of the training data.")] = ()
    WEIGHTS: Annotated[str, about("The model that `rcnn eval` scores when it is given none.")] = ""
    EVAL_PERIOD: Annotated[Natural, about("Iterations between evaluations in training; 0 for the end only.")] = 0
    EVAL_COUNT: Annotated[Natural, about("If not 0, sets `EVAL_PERIOD` to give this many evaluations.")] = 0
    SCALE: Annotated[Pixels, about("Shorter side.")] = 600
    MAX_SIZE: Annotated[Pixels, about("Cap on the longer side.")] = 1000

    RPN_PRE_NMS_TOP_N: Annotated[int, about("Proposals kept a level before NMS; 0 for all.")] = 12000
    RPN_POST_NMS_TOP_N: Annotated[Count, about("Proposals kept an image after NMS.")] = 2000
    RPN_NMS_THRESH: Annotated[Overlap, about("IoU at which a proposal suppresses another.")] = 0.7
    RPN_MIN_SIZE: Annotated[NonNegative, about("Smallest side of a proposal, in the picture's own pixels.")] = 0

    BBOX_REG: Annotated[bool, about("Move each proposal by the box head's deltas.")] = True
    SCORE_THRESH: Annotated[Fraction, about("Keep detections that score above this.")] = 0.05
    NMS: Annotated[Overlap, about("IoU at which a detection suppresses another of its class.")] = 0.3
    DETECTIONS_PER_IM: Annotated[Count, about("Detections kept, and scored, an image.")] = 100

    BBOX_AUG: unread.BoxAugmentation = unread.BoxAugmentation()
    BBOX_VOTE: unread.BoxVote = unread.BoxVote()
    KPS_AUG: unread.KeypointAugmentation = unread.KeypointAugmentation()
    MASK_AUG: unread.MaskAugmentation = unread.MaskAugmentation()
    SOFT_NMS: unread.SoftNms = unread.SoftNms()
    CLASS_SPECIFIC_AR: bool = False
    COMPETITION_MODE: bool = True
    FORCE_JSON_DATASET_EVAL: bool = False
    GENERATE_PROPOSALS_ON_GPU: bool = False
    PRECOMPUTED_PROPOSALS: bool = True
    PROPOSAL_FILES: tuple[str, ...] = ()
    PROPOSAL_LIMIT: int = 2000


class Solver(Section, frozen=True):
    MAX_ITER: Annotated[Count, about("Iterations to train for.")] = 40000
    EPOCHS: Annotated[NonNegative, about("If not 0, sets `MAX_ITER` to see each image this many times.")] = 0.0
    BASE_LR: Annotated[Positive, about("Learning rate after warm-up.")] = 0.001
    LR_POLICY: Annotated[
        Literal["step", "steps_with_decay", "steps_with_lrs", "cosine_decay", "exp_decay"], about("How the rate falls.")
    ] = "step"
    GAMMA: Annotated[Positive, about("Factor at each step; for `exp_decay`, over the whole run.")] = 0.1
    STEP_SIZE: Annotated[Count, about("Iterations between the steps of the `step` policy.")] = 30000
    STEPS: Annotated[tuple[Natural, ...], about("Where each rate of a `steps_with_*` policy starts, from 0.")] = ()
    STEP_FRACTIONS: Annotated[tuple[Fraction, ...], about("If not empty, sets `STEPS` as shares of the run.")] = ()
    LRS: Annotated[tuple[Positive, ...], about("The rate from each of `STEPS`, for `steps_with_lrs`.")] = ()

    WARM_UP_ITERS: Annotated[Natural, about("Iterations of warm-up.")] = 500
    WARM_UP_FRACTION: Annotated[Fraction, about("If not 0, sets `WARM_UP_ITERS` as a share of the run.")] = 0.0
    WARM_UP_FACTOR: Annotated[Fraction, about("Share of the rate that warm-up starts at.")] = 1 / 3
    WARM_UP_METHOD: Annotated[Literal["linear", "constant"], about("Whether that share rises to 1.")] = "linear"

    MOMENTUM: Annotated[float, Meta(ge=0, lt=1), about("Momentum of SGD.")] = 0.9
    SCALE_MOMENTUM: Annotated[bool, about("When the rate jumps, scale the velocity with it.")] = True
    SCALE_MOMENTUM_THRESHOLD: Annotated[float, Meta(ge=1), about("A change by more than this factor is a jump.")] = 1.1
    WEIGHT_DECAY: Annotated[NonNegative, about("L2 penalty on weights.")] = 0.0005
    WEIGHT_DECAY_GN: Annotated[NonNegative, about("L2 penalty on GroupNorm's scales.")] = 0.0
    LOG_LR_CHANGE_THRESHOLD: float = 1.1


class DataLoader(Section, frozen=True):
    NUM_THREADS: Annotated[Natural, about("Processes that decode images, at most one fewer than the cores.")] = 4
    BLOBS_QUEUE_CAPACITY: int = 8
    MINIBATCH_QUEUE_SIZE: int = 64


class Config(Section, frozen=True):
    NUM_GPUS: Annotated[Count, about("Groups of `TRAIN.IMS_PER_BATCH` images an iteration, on any hardware.")] = 1
    RNG_SEED: Annotated[Natural, about("Decides initial weights, the order of images and every sample.")] = 3
    OUTPUT_DIR: Annotated[str, about("Where a new folder of results is made when `-o` is not given.")] = "runs"
    DATA_ROOT: Annotated[str, about("Where catalogue names are looked up. Empty for `$RCNN_DATA_ROOT`.")] = ""
    IMAGE_DIR: Annotated[str, about("The image folder, as `--images`. Empty to find it beside the json.")] = ""
    EXIF: Annotated[Exif, about("How boxes relate to rotated photographs, as `--exif`.")] = "auto"
    PIXEL_ORDER: Annotated[Literal["BGR", "RGB"], about("Order of the input's channels. The weights decide.")] = "BGR"
    PIXEL_MEANS: Annotated[
        tuple[tuple[tuple[float, float, float]]], about("Subtracted from 0..255 pixels, in that order.")
    ] = (((102.9801, 115.9465, 122.7717),),)
    PIXEL_STDS: Annotated[tuple[Positive, Positive, Positive], about("What they are then divided by.")] = (1, 1, 1)
    BBOX_XFORM_CLIP: Annotated[Positive, about("Cap on a predicted log of width or height.")] = math.log(1000 / 16)

    MODEL: Model = Model()
    RESNETS: ResNets = ResNets()
    GROUP_NORM: GroupNorm = GroupNorm()
    FPN: Fpn = Fpn()
    RPN: Rpn = Rpn()
    FAST_RCNN: FastRcnn = FastRcnn()
    TRAIN: Train = Train()
    TEST: Test = Test()
    SOLVER: Solver = Solver()
    DATA_LOADER: DataLoader = DataLoader()

    CLUSTER: unread.Cluster = unread.Cluster()
    KRCNN: unread.KeypointHead = unread.KeypointHead()
    MRCNN: unread.MaskHead = unread.MaskHead()
    RETINANET: unread.RetinaNet = unread.RetinaNet()
    RFCN: unread.Rfcn = unread.Rfcn()
    DEDUP_BOXES: float = 1 / 16
    DOWNLOAD_CACHE: str = "/tmp/detectron-download-cache"
    EPS: float = 1e-14
    EXPECTED_RESULTS: tuple[tuple[str, str, str, float | tuple[float, float]], ...] = ()
    EXPECTED_RESULTS_ATOL: float = 0.005
    EXPECTED_RESULTS_EMAIL: str = ""
    EXPECTED_RESULTS_RTOL: float = 0.1
    EXPECTED_RESULTS_SIGMA_TOL: float = 4
    MATLAB: str = "matlab"
    MEMONGER: bool = True
    MEMONGER_SHARE_ACTIVATIONS: bool = False
    ROOT_DIR: str = "."
    USE_NCCL: bool = False
    VIS: bool = False
    VIS_TH: float = 0.9

    @property
    def conventions(self) -> Conventions:
        return CONVENTIONS[self.MODEL.CONVENTIONS]

    @property
    def batch_size(self) -> int:
        """Images an iteration."""
        return self.NUM_GPUS * self.TRAIN.IMS_PER_BATCH

    @property
    def pad_multiple(self) -> int:
        return self.FPN.COARSEST_STRIDE if self.FPN.FPN_ON else 1
