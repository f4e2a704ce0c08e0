# The COCO baseline with no pyramid: anchors on res4, and res5 as the box head.
_BASE_: e2e_faster_rcnn_R-50-FPN_1x.yaml
MODEL:
  CONV_BODY: ResNet.add_ResNet50_conv4_body
FPN: {FPN_ON: false, MULTILEVEL_RPN: false, MULTILEVEL_ROIS: false}
RPN:
  SIZES: [32, 64, 128, 256, 512]
FAST_RCNN:
  ROI_BOX_HEAD: ResNet.add_ResNet_roi_conv5_head
  ROI_XFORM_RESOLUTION: 14
  ROI_XFORM_SAMPLING_RATIO: 0
TRAIN:
  IMS_PER_BATCH: 1
  RPN_PRE_NMS_TOP_N: 12000
TEST:
  RPN_PRE_NMS_TOP_N: 6000
SOLVER:
  MAX_ITER: 180000
  BASE_LR: 0.01
  STEPS: [0, 120000, 160000]
