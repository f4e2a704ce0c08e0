# For your own data.
_BASE_: finetune_resnet.yaml
