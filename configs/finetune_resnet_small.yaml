# For your own data on a CPU: finetune_resnet with ResNet-18 and smaller images.
_BASE_: finetune_resnet.yaml
NUM_GPUS: 1
FIT_LIMITS: true  # said again, so that crowded data may raise the limits below too
MODEL:
  CONV_BODY: FPN.add_fpn_ResNet18_conv5_body
TRAIN:
  WEIGHTS: hf://timm/resnet18.a1_in1k
  SCALES: [320]
  MAX_SIZE: 533
  RPN_PRE_NMS_TOP_N: 500
  RPN_POST_NMS_TOP_N: 500
  BATCH_SIZE_PER_IM: 128
  FG_FRACTION: 0.5  # a quarter of so few would leave objects out
TEST:
  SCALE: 320
  MAX_SIZE: 533
  RPN_POST_NMS_TOP_N: 500
SOLVER:
  EPOCHS: 8
  MIN_ITER: 400
