"""The keys that exist only so that Detectron's files load. Nothing that computes reads them.

A value that would turn on a feature which is not built is refused in validate.py.
"""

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

# Each with Detectron's default, whose type is the key's.
UNREAD: dict[str, object] = {
    "CLUSTER.ON_CLUSTER": False,
    "DATA_LOADER.BLOBS_QUEUE_CAPACITY": 8,
    "DATA_LOADER.MINIBATCH_QUEUE_SIZE": 64,
    "DOWNLOAD_CACHE": "/tmp/detectron-download-cache",
    "EPS": 1e-14,
    "EXPECTED_RESULTS_EMAIL": "",
    "KRCNN.DECONV_DIM": 256,
    "KRCNN.DECONV_KERNEL": 4,
    "KRCNN.DILATION": 1,
    "KRCNN.KEYPOINT_CONFIDENCE": "bbox",
    "KRCNN.NMS_OKS": False,
    "KRCNN.USE_DECONV": False,
    "MATLAB": "matlab",
    "MEMONGER": True,
    "MEMONGER_SHARE_ACTIVATIONS": False,
    "MODEL.EXECUTION_TYPE": "dag",
    "MODEL.TYPE": "",
    "MRCNN.UPSAMPLE_RATIO": 1,
    "MRCNN.USE_FC_OUTPUT": False,
    "RETINANET.SOFTMAX": False,
    "RFCN.PS_GRID_SIZE": 3,
    "ROOT_DIR": ".",
    "SOLVER.LOG_LR_CHANGE_THRESHOLD": 1.1,
    "TEST.BBOX_AUG.AREA_TH_HI": 180**2,
    "TEST.BBOX_AUG.AREA_TH_LO": 50**2,
    "TEST.BBOX_AUG.SCALE_SIZE_DEP": False,
    "TEST.CLASS_SPECIFIC_AR": False,
    "TEST.COMPETITION_MODE": True,
    "TEST.FORCE_JSON_DATASET_EVAL": False,
    "TEST.GENERATE_PROPOSALS_ON_GPU": False,
    "TEST.MASK_AUG.AREA_TH": 180**2,
    "TEST.MASK_AUG.SCALE_SIZE_DEP": False,
    "TEST.PRECOMPUTED_PROPOSALS": True,
    "TRAIN.AUTO_RESUME": True,
    "TRAIN.COPY_WEIGHTS": False,
    "TRAIN.GENERATE_PROPOSALS_ON_GPU": False,
    "USE_NCCL": False,
    "VIS": False,
    "VIS_TH": 0.9,
}
