"""Operations on tensors, in plain PyTorch. These are the reference implementations of the faster ones in fast/."""
