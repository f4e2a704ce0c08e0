"""Detectron's sections that nothing here reads. They keep its defaults so that its files load.

The switches that would turn these features on are refused in validate.py.
"""

from rcnn_cli.config.fields import Section

DEPRECATED = {
    "FINAL_MSG",
    "MODEL.DILATION",
    "ROOT_GPU_ID",
    "RPN.ON",
    "TEST.NUM_TEST_IMAGES",
    "TRAIN.BBOX_NORMALIZE_TARGETS_PRECOMPUTED",
    "TRAIN.DROPOUT",
    "USE_GPU_NMS",
}

RENAMED = {
    "MODEL.PS_GRID_SIZE": "RFCN.PS_GRID_SIZE",
    "MODEL.ROI_HEAD": "FAST_RCNN.ROI_BOX_HEAD",
    "MRCNN.MASK_HEAD_NAME": "MRCNN.ROI_MASK_HEAD",
    "TEST.DATASET": "TEST.DATASETS",
    "TEST.PROPOSAL_FILE": "TEST.PROPOSAL_FILES",
    "TEST.SCALES": "TEST.SCALE",
    "TRAIN.DATASET": "TRAIN.DATASETS",
    "TRAIN.PROPOSAL_FILE": "TRAIN.PROPOSAL_FILES",
}


class Cluster(Section, frozen=True):
    ON_CLUSTER: bool = False


class Rfcn(Section, frozen=True):
    PS_GRID_SIZE: int = 3


class KeypointHead(Section, frozen=True):
    CONV_HEAD_DIM: int = 256
    CONV_HEAD_KERNEL: int = 3
    CONV_INIT: str = "GaussianFill"
    DECONV_DIM: int = 256
    DECONV_KERNEL: int = 4
    DILATION: int = 1
    HEATMAP_SIZE: int = -1
    INFERENCE_MIN_SIZE: int = 0
    KEYPOINT_CONFIDENCE: str = "bbox"
    LOSS_WEIGHT: float = 1.0
    MIN_KEYPOINT_COUNT_FOR_VALID_MINIBATCH: int = 20
    NMS_OKS: bool = False
    NORMALIZE_BY_VISIBLE_KEYPOINTS: bool = True
    NUM_KEYPOINTS: int = -1
    NUM_STACKED_CONVS: int = 8
    ROI_KEYPOINTS_HEAD: str = ""
    ROI_XFORM_METHOD: str = "RoIAlign"
    ROI_XFORM_RESOLUTION: int = 7
    ROI_XFORM_SAMPLING_RATIO: int = 0
    UP_SCALE: int = -1
    USE_DECONV: bool = False
    USE_DECONV_OUTPUT: bool = False


class _Augmentation(Section, frozen=True):
    ENABLED: bool = False
    ASPECT_RATIOS: tuple[float, ...] = ()
    ASPECT_RATIO_H_FLIP: bool = False
    H_FLIP: bool = False
    MAX_SIZE: int = 4000
    SCALES: tuple[int, ...] = ()
    SCALE_H_FLIP: bool = False
    SCALE_SIZE_DEP: bool = False


class BoxAugmentation(_Augmentation, frozen=True):
    AREA_TH_HI: int = 180**2
    AREA_TH_LO: int = 50**2
    COORD_HEUR: str = "UNION"
    SCORE_HEUR: str = "UNION"


class MaskAugmentation(_Augmentation, frozen=True):
    AREA_TH: int = 180**2
    HEUR: str = "SOFT_AVG"


class KeypointAugmentation(_Augmentation, frozen=True):
    AREA_TH: int = 180**2
    HEUR: str = "HM_AVG"
