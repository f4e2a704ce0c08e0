# Detectron's COCO baseline: Faster R-CNN, ResNet-50, feature pyramid, 90,000 iterations of 16 images.
NUM_GPUS: 8
MODEL:
  TYPE: generalized_rcnn
  FASTER_RCNN: true
  CONV_BODY: FPN.add_fpn_ResNet50_conv5_body
  NUM_CLASSES: 81
FPN: {FPN_ON: true, MULTILEVEL_RPN: true, MULTILEVEL_ROIS: true}
FAST_RCNN:
  ROI_BOX_HEAD: fast_rcnn_heads.add_roi_2mlp_head
  ROI_XFORM_METHOD: RoIAlign
  ROI_XFORM_RESOLUTION: 7
  ROI_XFORM_SAMPLING_RATIO: 2
TRAIN:
  DATASETS: [coco_2017_train]
  WEIGHTS: https://dl.fbaipublicfiles.com/detectron/ImageNetPretrained/MSRA/R-50.pkl
  SCALES: [800]
  MAX_SIZE: 1333
  RPN_PRE_NMS_TOP_N: 2000
  BATCH_SIZE_PER_IM: 512
TEST:
  DATASETS: [coco_2017_val]
  SCALE: 800
  MAX_SIZE: 1333
  RPN_PRE_NMS_TOP_N: 1000
  RPN_POST_NMS_TOP_N: 1000
  NMS: 0.5
SOLVER:
  MAX_ITER: 90000
  BASE_LR: 0.02
  LR_POLICY: steps_with_decay
  STEPS: [0, 60000, 80000]
  WEIGHT_DECAY: 0.0001
