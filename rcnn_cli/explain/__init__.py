"""What the model is given to learn from: anchor coverage, Detectron's blobs, pictures."""
