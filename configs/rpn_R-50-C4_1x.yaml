# The COCO baseline of the RPN alone, with no pyramid.
_BASE_: e2e_faster_rcnn_R-50-C4_1x.yaml
MODEL: {FASTER_RCNN: false, RPN_ONLY: true}
TRAIN:
  IMS_PER_BATCH: 2
TEST:
  RPN_PRE_NMS_TOP_N: 12000
  RPN_POST_NMS_TOP_N: 2000
SOLVER:
  MAX_ITER: 90000
  BASE_LR: 0.02
  STEPS: [0, 60000, 80000]
