# A tiny network that learns generated shapes from nothing, with no download.
_BASE_: finetune_resnet.yaml
NUM_GPUS: 1
FIT_LIMITS: true
MODEL:
  CONV_BODY: FPN.add_fpn_ResNet18_conv5_body
  CLS_AGNOSTIC_BBOX_REG: false
RESNETS:
  WIDTH_PER_GROUP: 16
  STEM_FUNC: basic_gn_stem
  TRANS_FUNC: bottleneck_gn_transformation
  SHORTCUT_FUNC: basic_gn_shortcut
GROUP_NORM:
  NUM_GROUPS: 8
FPN:
  DIM: 32
  USE_GN: true
  RPN_ANCHOR_START_SIZE: 20
  RPN_MAX_LEVEL: 4
  ROI_MAX_LEVEL: 4
FAST_RCNN:
  MLP_HEAD_DIM: 128
MRCNN:
  ROI_MASK_HEAD: mask_rcnn_heads.mask_rcnn_fcn_head_v1up
  DIM_REDUCED: 16
  ROI_XFORM_RESOLUTION: 7
  RESOLUTION: 14
KRCNN:
  NUM_STACKED_CONVS: 3
  CONV_HEAD_DIM: 32
  ROI_XFORM_RESOLUTION: 7
  HEATMAP_SIZE: 28
  ROIS_PER_IM: 16
TRAIN:
  DATASETS: [shapes_train]
  WEIGHTS: ""
  FREEZE_AT: 0
  IMS_PER_BATCH: 4
  SCALES: [128]
  MAX_SIZE: 160
  RPN_BATCH_SIZE_PER_IM: 64
  RPN_PRE_NMS_TOP_N: 200
  RPN_POST_NMS_TOP_N: 200
  BATCH_SIZE_PER_IM: 64
  # The paper's own RoIs and losses, in float32.
  JITTERED_BOXES: 0
  GIOU_WEIGHT: 0
  SCORE_BY_IOU: false
  BF16_ON_CPU: false
TEST:
  DATASETS: [shapes_val]
  EVAL_COUNT: 2
  SCALE: 128
  MAX_SIZE: 160
  RPN_PRE_NMS_TOP_N: 200
  RPN_POST_NMS_TOP_N: 100
SOLVER:
  MAX_ITER: 600
  OPTIMIZER: sgd
  BASE_LR: 0.02
  BODY_LR_FACTOR: 1
  CLIP_NORM: 0
  WEIGHT_DECAY: 0.0001
  LR_POLICY: steps_with_decay
  STEP_FRACTIONS: [0, 0.67, 0.89]
