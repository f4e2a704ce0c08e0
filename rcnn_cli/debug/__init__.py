"""Tools that show a model's training data and targets, for `rcnn check`, `inspect-anchors` and `dump-blobs`."""
