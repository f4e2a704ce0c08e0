# The COCO baseline of Mask R-CNN.
_BASE_: e2e_faster_rcnn_R-50-FPN_1x.yaml
MODEL:
  MASK_ON: true
MRCNN:
  ROI_MASK_HEAD: mask_rcnn_heads.mask_rcnn_fcn_head_v1up4convs
  ROI_XFORM_RESOLUTION: 14
  ROI_XFORM_SAMPLING_RATIO: 2
  RESOLUTION: 28
  DILATION: 1
  CONV_INIT: MSRAFill
