# For your own data, in minutes on a CPU: ConvNeXt-T under a lean pyramid, taught on mosaics of crops.
# docs/recipe.md gives the reason for each choice.
_BASE_: finetune_resnet.yaml
NUM_GPUS: 1
FIT_LIMITS: true  # said again, so that crowded data may raise the limits below too
FIT:
  OBJECT_SIDE: 32
  SCALES: [480, 640]
  CROP: 416
  ANCHORS: true
MODEL:
  CONV_BODY: timm/convnext_tiny.fb_in22k
FPN:
  DIM: 128
  RPN_MIN_LEVEL: 3  # P2 would cost more than all the other levels together
  ROI_MIN_LEVEL: 3
  ROI_CANONICAL_SCALE: 160
  DETAIL_DIM: 32  # these two are read only when TRAIN.WEIGHTS names a ViT
  DEEP_MAPS: 3
FAST_RCNN:
  MLP_HEAD_DIM: 256
  CASCADE_IOUS: [0.5, 0.5]
  CASCADE_SHARES_HEAD: true
MRCNN:
  DIM_REDUCED: 64
KRCNN:
  NUM_STACKED_CONVS: 6
  CONV_HEAD_DIM: 96
  ROIS_PER_IM: 24
AUGMENT:
  ZOOM: [0.75, 1.25]
  MOSAIC: 0.8
TRAIN:
  WEIGHTS: hf://timm/convnext_tiny.fb_in22k
  FREEZE_AT: 3
  IMS_PER_BATCH: 1
  RPN_POSITIVE_OVERLAP: 0.6
  RPN_PRE_NMS_TOP_N: 300
  RPN_POST_NMS_TOP_N: 300
  BATCH_SIZE_PER_IM: 160
  FG_FRACTION: 0.5  # a quarter of so few would leave objects out
TEST:
  EVAL_COUNT: 2
  RPN_PRE_NMS_TOP_N: 500
  RPN_POST_NMS_TOP_N: 300
  SCORE_THRESH: 0.01
SOLVER:
  EPOCHS: 6
  MIN_ITER: 600
  OPTIMIZER: muon
  BASE_LR: 0.0005
  BODY_LR_FACTOR: 0.2
