# For your own data, where detecting must be quick: finetune_small with ResNet-18 and smaller pictures.
_BASE_: finetune_small.yaml
FIT_LIMITS: true
FIT:
  OBJECT_SIDE: 26
  SCALES: [352, 512]
  CROP: 384
MODEL:
  CONV_BODY: FPN.add_fpn_ResNet18_conv5_body
FPN:
  DIM: 96
TRAIN:
  WEIGHTS: hf://timm/resnet18.a1_in1k
  FREEZE_AT: 2
TEST:
  RPN_PRE_NMS_TOP_N: 300
  RPN_POST_NMS_TOP_N: 150
SOLVER:
  EPOCHS: 12
  MIN_ITER: 1000
  BODY_LR_FACTOR: 0.25
