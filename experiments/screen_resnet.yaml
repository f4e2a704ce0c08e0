_BASE_: screen_convnext.yaml
MODEL: {CONV_BODY: FPN.add_fpn_ResNet18_conv5_body}
TRAIN: {WEIGHTS: "hf://timm/resnet18.a1_in1k", FREEZE_AT: 2}
SOLVER: {BODY_LR_FACTOR: 0.25}
