"""Writing a trained detector for other runtimes: ONNX and torchvision."""
