"""Every config key, with its type, range, meaning and default. Names and defaults are Detectron's where it has them."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta

from rcnn_cli.config.conventions import CONVENTIONS, Conventions
from rcnn_cli.config.fields import (
    MOST_PIXELS,
    Count,
    Fraction,
    Images,
    Natural,
    NonNegative,
    Overlap,
    Pixels,
    Positive,
    Section,
    about,
)
from rcnn_cli.config.model_schema import (
    BoxHeadConfig,
    FpnConfig,
    GroupNormConfig,
    KeypointHeadConfig,
    MaskHeadConfig,
    ModelConfig,
    ResNetConfig,
    RetinaNetConfig,
    RpnConfig,
)

Exif = Literal["auto", "displayed", "stored", "stretched"]
Zoom = Annotated[float, Meta(ge=1 / 16, le=4)]


class SoftNmsConfig(Section, frozen=True):
    ENABLED: Annotated[bool, about("Lower the scores of overlapping detections in place of removing them.")] = False
    METHOD: Annotated[Literal["linear", "gaussian", "hard"], about("How a score falls with the overlap.")] = "linear"
    SIGMA: Annotated[Positive, about("Width of the `gaussian` method.")] = 0.5


class BoxVoteConfig(Section, frozen=True):
    ENABLED: Annotated[bool, about("Move each detection to the mean of the boxes that overlap it.")] = False
    VOTE_TH: Annotated[Overlap, about("A box with at least this IoU has a vote.")] = 0.8
    SCORING_METHOD: Annotated[
        Literal["ID", "AVG", "IOU_AVG", "GENERALIZED_AVG", "QUASI_SUM", "TEMP_AVG"],
        about("How the voters' scores combine; `ID` keeps the detection's own."),
    ] = "ID"
    SCORING_METHOD_BETA: Annotated[Positive, about("The exponent or temperature of `SCORING_METHOD`.")] = 1.0


class ViewsConfig(Section, frozen=True):
    """The views of an image that test-time augmentation adds to the usual one."""

    ENABLED: Annotated[bool, about("Merge what the head finds in several views of each image.")] = False
    H_FLIP: Annotated[bool, about("Also run on the mirrored image.")] = False
    SCALES: Annotated[tuple[Pixels, ...], about("Also run at each of these shorter sides.")] = ()
    MAX_SIZE: Annotated[Pixels, about("Cap on the longer side under `SCALES`.")] = 4000
    SCALE_H_FLIP: Annotated[bool, about("Also run on the mirror of each of `SCALES`.")] = False
    ASPECT_RATIOS: Annotated[tuple[Zoom, ...], about("Also run with the width times each of these.")] = ()
    ASPECT_RATIO_H_FLIP: Annotated[bool, about("Also run on the mirror of each of `ASPECT_RATIOS`.")] = False


class BoxViewsConfig(ViewsConfig, frozen=True):
    SCORE_HEUR: Annotated[
        Literal["UNION", "AVG", "ID"],
        about("Pool the views' RoIs or, for stored proposals, take their mean or the plain view's."),
    ] = "UNION"
    COORD_HEUR: Annotated[Literal["UNION", "AVG", "ID"], about("As `SCORE_HEUR`, for the boxes.")] = "UNION"


class MaskViewsConfig(ViewsConfig, frozen=True):
    HEUR: Annotated[Literal["SOFT_AVG", "SOFT_MAX", "LOGIT_AVG"], about("How the views' masks merge.")] = "SOFT_AVG"


class KeypointViewsConfig(ViewsConfig, frozen=True):
    HEUR: Annotated[Literal["HM_AVG", "HM_MAX"], about("How the views' heatmaps merge.")] = "HM_AVG"
    SCALE_SIZE_DEP: Annotated[bool, about("A large object skips the larger views, and others the smaller.")] = False
    AREA_TH: Annotated[Natural, about("The area from which an object is large.")] = 180**2


class TrainConfig(Section, frozen=True):
    DATASETS: Annotated[tuple[str, ...], about("Folders, json files or catalogue names, trained on as one.")] = ()
    WEIGHTS: Annotated[str, about("A body or a whole detector: a path, a URL, `hf://` or `torchvision://`.")] = ""
    FREEZE_AT: Annotated[int, Meta(ge=0, le=5), about("Keep the stem (1) and stages up to this one fixed.")] = 2
    FREEZE_CONV_BODY: Annotated[bool, about("Keep the whole body and pyramid fixed.")] = False
    SNAPSHOT_ITERS: Annotated[Count, about("Save the state to resume from every this many over `NUM_GPUS`.")] = 80000
    SNAPSHOT_MINUTES: Annotated[Positive, about("Also save after so many minutes without a snapshot.")] = 5.0
    BF16_ON_CPU: Annotated[bool, about("`--precision auto` trains in bf16 on a CPU that has instructions for it.")] = (
        False
    )

    IMS_PER_BATCH: Annotated[Images, about("Images a group. Losses are normalised within a group.")] = 2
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
    RPN_FG_FRACTION: Annotated[Fraction, about("At most this share of the sampled anchors is positive.")] = 0.5
    RPN_PRE_NMS_TOP_N: Annotated[int, about("Proposals kept a level before NMS; 0 for all.")] = 12000
    RPN_POST_NMS_TOP_N: Annotated[Count, about("Proposals kept after NMS; for two images under `detectron`.")] = 2000
    RPN_NMS_THRESH: Annotated[Overlap, about("IoU at which a proposal suppresses another.")] = 0.7
    RPN_MIN_SIZE: Annotated[NonNegative, about("Smallest side of a proposal, in the picture's own pixels.")] = 0

    BATCH_SIZE_PER_IM: Annotated[Count, about("RoIs sampled an image.")] = 64
    FG_FRACTION: Annotated[Fraction, about("At most this share of the sampled RoIs is foreground.")] = 0.25
    FG_THRESH: Annotated[Overlap, about("An RoI with at least this IoU is foreground.")] = 0.5
    BG_THRESH_HI: Annotated[Fraction, about("An RoI with less than this IoU is background.")] = 0.5
    BG_THRESH_LO: Annotated[Fraction, about("An RoI with less than this IoU is not sampled as background.")] = 0.0
    BBOX_THRESH: Annotated[Overlap, about("An RoI with at least this IoU learns its object's box.")] = 0.5
    JITTERED_BOXES: Annotated[
        int, Meta(ge=0, le=100_000), about("Randomly moved copies of an image's objects to add to its RoIs.")
    ] = 0
    GIOU_WEIGHT: Annotated[NonNegative, about("If not 0, RoIs learn their boxes by GIoU, times this.")] = 0.0
    SCORE_BY_IOU: Annotated[bool, about("Teach an RoI a lower score the worse its predicted box fits.")] = False

    PROPOSAL_FILES: Annotated[tuple[str, ...], about("Fast R-CNN's proposals, a file for each of `DATASETS`.")] = ()
    CROWD_FILTER_THRESH: Annotated[Fraction, about("Drop stored proposals this much inside a crowd; 0 keeps them.")] = (
        0.7
    )


class AugmentConfig(Section, frozen=True):
    ZOOM: Annotated[
        tuple[Zoom, Zoom], about("Each image is resized by a further factor between these, and cut to its usual size.")
    ] = (1.0, 1.0)
    CROP: Annotated[
        int, Meta(ge=0, le=MOST_PIXELS), about("If not 0, cut each image to at most this a side, around an object.")
    ] = 0
    MOSAIC: Annotated[Fraction, about("The share of examples that are made of four images' crops.")] = 0.0
    COLOUR: Annotated[
        Fraction, about("Random brightness, contrast, saturation and hue. At 1, the first three halve or double.")
    ] = 0.0
    VERTICAL_FLIPS: Annotated[bool, about("Turn half of the images upside down.")] = False
    QUARTER_TURNS: Annotated[bool, about("Turn and mirror images in all eight ways, as suits a view from above.")] = (
        False
    )


class FitConfig(Section, frozen=True):
    OBJECT_SIDE: Annotated[
        NonNegative,
        about("If not 0, sets `TRAIN.SCALES` and `TEST.SCALE` so that three quarters of the objects are this large."),
    ] = 0.0
    SCALES: Annotated[tuple[Pixels, Pixels], about("The range for `OBJECT_SIDE`. Masks take its top.")] = (256, 800)
    CROP: Annotated[
        int,
        Meta(ge=0, le=MOST_PIXELS),
        about("If not 0, sets `AUGMENT.CROP` to this, or more if that would cut the large objects."),
    ] = 0
    ANCHORS: Annotated[bool, about("Set the sizes and ratios of an FPN's or a RetinaNet's anchors.")] = False


class TestConfig(Section, frozen=True):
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
    CLASS_AGNOSTIC_NMS: Annotated[bool, about("Run NMS across classes, so that an object gets one name.")] = False
    DETECTIONS_PER_IM: Annotated[Count, about("Detections kept, and scored, an image.")] = 100

    SOFT_NMS: SoftNmsConfig = SoftNmsConfig()
    BBOX_VOTE: BoxVoteConfig = BoxVoteConfig()
    BBOX_AUG: BoxViewsConfig = BoxViewsConfig()
    MASK_AUG: MaskViewsConfig = MaskViewsConfig()
    KPS_AUG: KeypointViewsConfig = KeypointViewsConfig()

    PROPOSAL_FILES: Annotated[tuple[str, ...], about("Fast R-CNN's proposals, a file for each of `DATASETS`.")] = ()
    PROPOSAL_LIMIT: Annotated[int, about("Stored proposals used an image; 0 for all.")] = 2000


class SolverConfig(Section, frozen=True):
    MAX_ITER: Annotated[Count, about("Iterations to train for.")] = 40000
    EPOCHS: Annotated[NonNegative, about("If not 0, sets `MAX_ITER` to see each image this many times.")] = 0.0
    MIN_ITER: Annotated[Natural, about("The fewest iterations for `EPOCHS`. Setting that again lifts it.")] = 0
    PATIENCE: Annotated[Natural, about("If not 0, stop once this many evaluations bring no better score.")] = 0
    BASE_LR: Annotated[Positive, about("Learning rate after warm-up.")] = 0.001
    BODY_LR_FACTOR: Annotated[Positive, about("Multiplies the backbone's learning rate.")] = 1.0
    LAYER_DECAY: Annotated[Overlap, about("Each block of the body learns at this times the next one's rate.")] = 1.0
    EMA_DECAY: Annotated[
        float, Meta(ge=0, lt=1), about("If not 0, score and keep a moving average of the weights, with this decay.")
    ] = 0.0
    CLIP_NORM: Annotated[NonNegative, about("If not 0, a longer gradient is scaled down to this length.")] = 0.0
    LR_POLICY: Annotated[
        Literal["step", "steps_with_decay", "steps_with_lrs", "cosine_decay", "exp_decay", "late_linear"],
        about("How the rate falls. `late_linear` holds it, then takes it to 0 over the last 60% of the run."),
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

    OPTIMIZER: Annotated[
        Literal["sgd", "adamw", "muon"], about("AdamW and Muon want about a fiftieth of SGD's rate.")
    ] = "sgd"
    MOMENTUM: Annotated[float, Meta(ge=0, lt=1), about("Momentum of SGD or Muon, and AdamW's first beta.")] = 0.9
    SCALE_MOMENTUM: Annotated[bool, about("When the rate jumps, scale the velocity with it.")] = True
    SCALE_MOMENTUM_THRESHOLD: Annotated[float, Meta(ge=1), about("A change by more than this factor is a jump.")] = 1.1
    WEIGHT_DECAY: Annotated[NonNegative, about("L2 penalty on weights.")] = 0.0005
    WEIGHT_DECAY_GN: Annotated[NonNegative, about("L2 penalty on GroupNorm's scales.")] = 0.0


class DataLoaderConfig(Section, frozen=True):
    NUM_THREADS: Annotated[
        int,
        Meta(ge=-1),
        about("Workers that decode images, at most one fewer than the cores. -1 is 16 for a GPU and 4 for a CPU."),
    ] = -1


class Config(Section, frozen=True):
    NUM_GPUS: Annotated[Images, about("Groups of `TRAIN.IMS_PER_BATCH` images an iteration, on any hardware.")] = 1
    RNG_SEED: Annotated[Natural, about("Decides initial weights, the order of images and every sample.")] = 3
    OUTPUT_DIR: Annotated[str, about("Where a new folder of results is made when `-o` is not given.")] = "runs"
    DATA_ROOT: Annotated[str, about("Where catalogue names are looked up. Empty for `$RCNN_DATA_ROOT`.")] = ""
    IMAGE_DIR: Annotated[str, about("The image folder, as `--images`. Empty to find it beside the json.")] = ""
    SKIP_MISSING_IMAGES: Annotated[bool, about("Leave out, with a warning, images that are not there.")] = False
    EXIF: Annotated[Exif, about("How boxes relate to rotated photographs, as `--exif`.")] = "auto"
    PIXEL_ORDER: Annotated[Literal["BGR", "RGB"], about("Order of the input's channels. The weights decide.")] = "BGR"
    PIXEL_MEANS: Annotated[
        tuple[tuple[tuple[float, float, float]]], about("Subtracted from 0..255 pixels, in `PIXEL_ORDER`.")
    ] = (((102.9801, 115.9465, 122.7717),),)
    PIXEL_STDS: Annotated[tuple[Positive, Positive, Positive], about("Divide the pixels, after `PIXEL_MEANS`.")] = (
        1,
        1,
        1,
    )
    PIXEL_RANGE: Annotated[
        tuple[float, ...],
        about("The levels of a 16-bit or float picture that become 0 and 255. If empty, the training data decides."),
    ] = ()
    TILE: Annotated[
        int,
        Meta(ge=-1, le=MOST_PIXELS),
        about("Train and detect on tiles of this side, as `--tile`; 0 for none. At -1, `FIT.OBJECT_SIDE` may choose."),
    ] = -1
    TRAINED_SIZE: Annotated[
        tuple[Count, ...],
        Meta(max_length=2),
        about("The shorter and the longer side of a usual training picture, or tile. The data decides it."),
    ] = ()
    FIT_LIMITS: Annotated[bool, about("Raise the limits on proposals, RoIs and detections to suit the data.")] = False
    TENSORBOARD: Annotated[bool, about("Also log to TensorBoard, which the `tensorboard` extra installs.")] = False
    BBOX_XFORM_CLIP: Annotated[Positive, about("Cap on a predicted log of width or height.")] = math.log(1000 / 16)
    DEDUP_BOXES: Annotated[float, about("Stored test proposals that are equal at this scale count as one.")] = 1 / 16
    EXPECTED_RESULTS: Annotated[
        tuple[tuple[str, str, str, float | tuple[float, float]], ...],
        about("Rows of data set, task, metric and value (or mean and deviation) that an evaluation must meet."),
    ] = ()
    EXPECTED_RESULTS_ATOL: Annotated[NonNegative, about("How far a score may be from its expected value.")] = 0.005
    EXPECTED_RESULTS_RTOL: Annotated[NonNegative, about("A further tolerance, as a share of the value.")] = 0.1
    EXPECTED_RESULTS_SIGMA_TOL: Annotated[NonNegative, about("The tolerance in deviations, where one is given.")] = 4

    FIT: FitConfig = FitConfig()
    MODEL: ModelConfig = ModelConfig()
    RESNETS: ResNetConfig = ResNetConfig()
    GROUP_NORM: GroupNormConfig = GroupNormConfig()
    FPN: FpnConfig = FpnConfig()
    RPN: RpnConfig = RpnConfig()
    FAST_RCNN: BoxHeadConfig = BoxHeadConfig()
    MRCNN: MaskHeadConfig = MaskHeadConfig()
    KRCNN: KeypointHeadConfig = KeypointHeadConfig()
    RETINANET: RetinaNetConfig = RetinaNetConfig()
    TRAIN: TrainConfig = TrainConfig()
    AUGMENT: AugmentConfig = AugmentConfig()
    TEST: TestConfig = TestConfig()
    SOLVER: SolverConfig = SolverConfig()
    DATA_LOADER: DataLoaderConfig = DataLoaderConfig()

    unread: tuple[tuple[str, Any], ...] = ()  # those of detectron_compat.py that were given another value

    @property
    def conventions(self) -> Conventions:
        return CONVENTIONS[self.MODEL.CONVENTIONS]

    @property
    def batch_size(self) -> int:
        """Images an iteration."""
        return self.NUM_GPUS * self.TRAIN.IMS_PER_BATCH

    @property
    def stored_proposals(self) -> bool:
        """Fast R-CNN: the model has no anchors, and its RoIs come from a file."""
        return not (self.RPN.RPN_ON or self.RETINANET.RETINANET_ON)

    @property
    def is_tiled(self) -> bool:
        return self.TILE > 0

    @property
    def pad_multiple(self) -> int:
        return self.FPN.COARSEST_STRIDE if self.FPN.FPN_ON else 1
