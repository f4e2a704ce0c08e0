# For your own data: finetune, starting from torchvision's COCO-trained detector.
_BASE_: finetune.yaml
MODEL:
  CONVENTIONS: torchvision
TRAIN:
  WEIGHTS: torchvision://fasterrcnn_resnet50_fpn
