"""From a COCO json to batches on a device."""
