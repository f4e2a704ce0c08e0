"""The checks that data passes before training, which `rcnn check` runs alone."""
