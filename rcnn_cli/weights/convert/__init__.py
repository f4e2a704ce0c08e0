"""Reading the weights of Detectron, Detectron2, torchvision and timm under our names."""
