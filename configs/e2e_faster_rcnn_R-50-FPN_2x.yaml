# The ResNet-50 COCO baseline, trained twice as long.
_BASE_: e2e_faster_rcnn_R-50-FPN_1x.yaml
SOLVER:
  MAX_ITER: 180000
  STEPS: [0, 120000, 160000]
