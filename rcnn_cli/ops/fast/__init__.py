"""Faster versions of the operations in ops/. Each file names its reference, and none is needed to learn the model."""
