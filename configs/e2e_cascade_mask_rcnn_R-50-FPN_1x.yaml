# Detectron2's COCO baseline of Cascade Mask R-CNN.
_BASE_: e2e_cascade_rcnn_R-50-FPN_1x.yaml
MODEL:
  MASK_ON: true
MRCNN:
  ROI_MASK_HEAD: mask_rcnn_heads.mask_rcnn_fcn_head_v1up4convs
  ROI_XFORM_RESOLUTION: 14
  ROI_XFORM_SAMPLING_RATIO: 0
  RESOLUTION: 28
  DILATION: 1
  CONV_INIT: MSRAFill
