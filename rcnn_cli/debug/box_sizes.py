"""How large a data set's boxes are once training has resized their images."""

import numpy as np

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array, Dataset
from rcnn_cli.data.loading.transforms import Transform, training_resize

SIZES = {"under 16 px": 0, "16 to 32 px": 16, "32 to 96 px": 32, "96 to 256 px": 96, "over 256 px": 256}


def training_fits(dataset: Dataset, config: Config) -> Transform:
    """Return each image's resize transform for training. With several `TRAIN.SCALES`, the images take them in turn."""
    scales = np.resize(config.TRAIN.SCALES, len(dataset.images))
    return training_resize(dataset.images.sizes, scales, config)


def size_classes(dataset: Dataset, rows: Array, config: Config) -> Array:
    """Return the index into `SIZES` of each of these objects, by the square root of its area."""
    images, offset = dataset.objects.images[rows], config.conventions.offset
    sides = dataset.objects.boxes_xywh[rows, 2:] * dataset.images.box_scales[images]
    resized = (sides - offset) * training_fits(dataset, config).scale[images] + offset
    sizes = np.sqrt(resized.clip(min=0).prod(1)).astype(np.float32)
    return np.asarray(np.digitize(sizes, list(SIZES.values())) - 1)
