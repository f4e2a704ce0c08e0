"""Operations on tensors, in plain PyTorch. Each is the reference for its faster form in fast/."""
