# The COCO baseline of Mask R-CNN with no pyramid. The mask head shares res5 with the box head.
_BASE_: e2e_faster_rcnn_R-50-C4_1x.yaml
MODEL:
  MASK_ON: true
MRCNN:
  ROI_MASK_HEAD: mask_rcnn_heads.mask_rcnn_fcn_head_v0upshare
  ROI_XFORM_RESOLUTION: 14
  DILATION: 1
  CONV_INIT: MSRAFill
