"""What a model is given to learn from: `check`, `inspect-anchors` and `dump-blobs`."""
