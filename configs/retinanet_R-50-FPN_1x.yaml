# The COCO baseline of RetinaNet.
_BASE_: e2e_faster_rcnn_R-50-FPN_1x.yaml
MODEL: {TYPE: retinanet, FASTER_RCNN: false}
FPN:
  RPN_MIN_LEVEL: 3
  RPN_MAX_LEVEL: 7
  EXTRA_CONV_LEVELS: true
  COARSEST_STRIDE: 128
RETINANET:
  RETINANET_ON: true
  ASPECT_RATIOS: [1.0, 2.0, 0.5]
SOLVER:
  BASE_LR: 0.01
