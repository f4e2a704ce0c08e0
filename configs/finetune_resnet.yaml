# For your own data: the plain Faster R-CNN on ResNet-50, with a schedule that follows the size of the data set.
# docs/recipe.md gives the reason for each choice.
_BASE_: e2e_mask_rcnn_R-50-FPN_1x.yaml
NUM_GPUS: 4
FIT_LIMITS: true
MODEL:
  CONVENTIONS: detectron2
  MASK_ON: false  # the head is described, so `MODEL.MASK_ON True` is all that masks need
  NUM_CLASSES: -1
  CLS_AGNOSTIC_BBOX_REG: true  # a rare class then learns its boxes from the common ones
# How these weights are fed. Training takes this from the weights; dump-blobs, which loads none, takes it from here.
PIXEL_ORDER: RGB
PIXEL_MEANS: [123.675, 116.28, 103.53]
PIXEL_STDS: [58.395, 57.12, 57.375]
RESNETS:
  STRIDE_1X1: false
KRCNN:  # and `MODEL.KEYPOINTS_ON True` is all that keypoints need
  ROI_KEYPOINTS_HEAD: keypoint_rcnn_heads.add_roi_pose_head_v1convX
  CONV_INIT: MSRAFill
  ROI_XFORM_RESOLUTION: 14
  ROI_XFORM_SAMPLING_RATIO: 2
  USE_DECONV_OUTPUT: true
  UP_SCALE: 2
  HEATMAP_SIZE: 56
  ROIS_PER_IM: 32
  MIN_KEYPOINT_COUNT_FOR_VALID_MINIBATCH: 0
RETINANET:
  TOWER_INIT: MSRAFill  # for `RETINANET.RETINANET_ON True`, whose usual start is too slow for a short run
TRAIN:
  DATASETS: []
  WEIGHTS: hf://timm/resnet50.a1_in1k
  KEEP_EMPTY: true
  JITTERED_BOXES: 64
  GIOU_WEIGHT: 3
  SCORE_BY_IOU: true
  BF16_ON_CPU: true
TEST:
  DATASETS: []
  EVAL_COUNT: 4
SOLVER:
  EPOCHS: 16
  MIN_ITER: 400
  OPTIMIZER: adamw  # SGD at the usual 0.01 can diverge on small batches
  BASE_LR: 0.0003
  BODY_LR_FACTOR: 0.25  # at the heads' rate, the body forgets ImageNet before they have learnt to read it
  CLIP_NORM: 1
  WEIGHT_DECAY: 0.05
  LR_POLICY: late_linear
  STEPS: []
  WARM_UP_FRACTION: 0.1
  WARM_UP_FACTOR: 0.01
