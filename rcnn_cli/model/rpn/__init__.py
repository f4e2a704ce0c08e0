"""The first stage, the region proposal network: from feature maps to boxes that may hold an object."""
