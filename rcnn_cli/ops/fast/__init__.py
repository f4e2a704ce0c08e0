"""Faster forms of the operations in ops/. Each names its reference, and a learner can skip them all."""
