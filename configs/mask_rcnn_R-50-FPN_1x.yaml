# The COCO baseline of Mask R-CNN on stored proposals. It needs TRAIN.PROPOSAL_FILES and TEST.PROPOSAL_FILES.
_BASE_: e2e_mask_rcnn_R-50-FPN_1x.yaml
MODEL:
  FASTER_RCNN: false
TEST:
  PROPOSAL_LIMIT: 1000
