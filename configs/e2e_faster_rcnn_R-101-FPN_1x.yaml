# The COCO baseline with ResNet-101.
_BASE_: e2e_faster_rcnn_R-50-FPN_1x.yaml
MODEL:
  CONV_BODY: FPN.add_fpn_ResNet101_conv5_body
TRAIN:
  WEIGHTS: https://dl.fbaipublicfiles.com/detectron/ImageNetPretrained/MSRA/R-101.pkl
