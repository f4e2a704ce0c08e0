"""Fitting `PIXEL_RANGE` to training images of more than 8 bits, and checking other images against that range."""

import math
import os
from contextlib import suppress

from rcnn_cli.config.merge import updated
from rcnn_cli.config.schema import Config
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.dataset import Dataset
from rcnn_cli.data.images.bit_depth import Extent, extent_of, flattened_warning, is_flattened, range_for
from rcnn_cli.data.images.decode import JPEG_SUFFIXES, ImageError, read_levels
from rcnn_cli.messages import log

_MOST_READ = 200  # images, spread evenly over the data set


def with_pixel_range(config: Config, train: Dataset) -> Config:
    """Return `config` with `PIXEL_RANGE` fitted to the images of more than 8 bits in `train`, unless it is set."""
    if config.PIXEL_RANGE or not (extents := _extents(train)) or not (fitted := range_for(list(extents.values()))):
        return config
    log.info(f"To suit the pictures' levels, using PIXEL_RANGE ({fitted[0]:g}, {fitted[1]:g}).")
    return updated(config, {"PIXEL_RANGE": fitted})


def warn_of_levels(config: Config, dataset: Dataset, findings: Findings) -> None:
    """Warn of the first sampled image that `PIXEL_RANGE` would leave with almost no contrast."""
    for name, extent in _extents(dataset).items():
        if is_flattened(extent, config.PIXEL_RANGE):
            findings.add("warning", dataset.source, flattened_warning(name, extent, config.PIXEL_RANGE))
            return


def _extents(dataset: Dataset) -> dict[str, Extent]:
    """Return the range of pixel values, by path, of each image of more than 8 bits in a sample of `dataset`."""
    paths = [path for path in map(os.fsdecode, dataset.images.paths) if not path.lower().endswith(JPEG_SUFFIXES)]
    extents = {}
    for path in paths[:: max(1, math.ceil(len(paths) / _MOST_READ))]:
        with suppress(ImageError):  # the checks of the data report it
            if (levels := read_levels(path)) is not None:
                extents[path] = extent_of(levels)
    return extents
