# The COCO baseline of the RPN alone. Evaluating it writes proposals for Fast R-CNN.
_BASE_: e2e_faster_rcnn_R-50-FPN_1x.yaml
MODEL: {FASTER_RCNN: false, RPN_ONLY: true}
TEST:
  RPN_POST_NMS_TOP_N: 2000
