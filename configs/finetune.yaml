# For your own data: ResNet-50 from ImageNet weights, with a schedule that follows the size of the data set.
_BASE_: e2e_faster_rcnn_R-50-FPN_1x.yaml
NUM_GPUS: 4
MODEL:
  CONVENTIONS: detectron2
  NUM_CLASSES: -1
# How these weights are fed. Training takes this from the weights; dump-blobs, which loads none, takes it from here.
PIXEL_ORDER: RGB
PIXEL_MEANS: [123.675, 116.28, 103.53]
PIXEL_STDS: [58.395, 57.12, 57.375]
RESNETS:
  STRIDE_1X1: false
TRAIN:
  DATASETS: []
  WEIGHTS: hf://timm/resnet50.tv_in1k
  KEEP_EMPTY: true
TEST:
  DATASETS: []
  EVAL_COUNT: 4
SOLVER:
  EPOCHS: 16
  OPTIMIZER: adamw  # SGD at the usual 0.01 can diverge on small batches
  BASE_LR: 0.0002
  WEIGHT_DECAY: 0.05
  LR_POLICY: cosine_decay
  STEPS: []
  WARM_UP_FRACTION: 0.1
  WARM_UP_FACTOR: 0.01
