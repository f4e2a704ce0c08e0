"""Decoding image files, arrays and tensors into 8-bit RGB."""
