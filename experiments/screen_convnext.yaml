_BASE_: screen_dinov2.yaml
MODEL: {CONV_BODY: timm/convnext_tiny.fb_in22k}
FAST_RCNN: {MLP_HEAD_DIM: 256}
TRAIN: {WEIGHTS: "hf://timm/convnext_tiny.fb_in22k"}
SOLVER: {BODY_LR_FACTOR: 0.2}
