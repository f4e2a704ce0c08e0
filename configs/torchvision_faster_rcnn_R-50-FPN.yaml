# The model that torchvision calls fasterrcnn_resnet50_fpn, on the schedule of the COCO baseline.
_BASE_: e2e_faster_rcnn_R-50-FPN_1x.yaml
MODEL:
  CONVENTIONS: torchvision
TRAIN:
  WEIGHTS: hf://timm/resnet50.tv_in1k
