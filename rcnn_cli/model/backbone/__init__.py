"""From pixels to feature maps: a body such as a ResNet, and the pyramid that is built on it."""
