# For your own data: finetune_resnet, starting from torchvision's COCO-trained detector.
_BASE_: finetune_resnet.yaml
MODEL:
  CONVENTIONS: torchvision
  CLS_AGNOSTIC_BBOX_REG: false  # as those weights have it
TRAIN:
  WEIGHTS: torchvision://fasterrcnn_resnet50_fpn
SOLVER:
  BASE_LR: 0.0001  # the heads have something to forget too
