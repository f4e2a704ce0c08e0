"""The detector's operations on tensors. Each Triton kernel sits beside a PyTorch twin, which specifies it."""
