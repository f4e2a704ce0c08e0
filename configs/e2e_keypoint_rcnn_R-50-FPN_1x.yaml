# The COCO baseline of Keypoint R-CNN.
_BASE_: e2e_faster_rcnn_R-50-FPN_1x.yaml
MODEL:
  KEYPOINTS_ON: true
  NUM_CLASSES: 2
KRCNN:
  ROI_KEYPOINTS_HEAD: keypoint_rcnn_heads.add_roi_pose_head_v1convX
  NUM_KEYPOINTS: 17
  CONV_HEAD_DIM: 512
  CONV_INIT: MSRAFill
  ROI_XFORM_RESOLUTION: 14
  ROI_XFORM_SAMPLING_RATIO: 2
  USE_DECONV_OUTPUT: true
  UP_SCALE: 2
  HEATMAP_SIZE: 56
TRAIN:
  DATASETS: [keypoints_coco_2017_train]
  SCALES: [640, 672, 704, 736, 768, 800]
TEST:
  DATASETS: [keypoints_coco_2017_val]
