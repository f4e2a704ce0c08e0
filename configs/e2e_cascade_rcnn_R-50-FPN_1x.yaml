# Cascade R-CNN on COCO: three box heads in a row, with Detectron2's conventions and settings.
_BASE_: e2e_faster_rcnn_R-50-FPN_1x.yaml
MODEL:
  CONVENTIONS: detectron2
  CLS_AGNOSTIC_BBOX_REG: true
FAST_RCNN:
  CASCADE_IOUS: [0.6, 0.7]
  ROI_XFORM_SAMPLING_RATIO: 0
TRAIN:
  SCALES: [640, 672, 704, 736, 768, 800]
  RPN_POST_NMS_TOP_N: 2000  # twice what these conventions give one head
