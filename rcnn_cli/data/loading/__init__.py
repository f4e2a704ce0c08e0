"""From a `Dataset` to batches on the device: sample, decode, transform, collate and copy."""
