"""Config keys that depend on the training data: the number of classes, the pixel range, mirroring, sizes and limits."""

import numpy as np

from rcnn_cli.config.keys import flatten
from rcnn_cli.config.limits import raised_limits
from rcnn_cli.config.merge import Request, updated
from rcnn_cli.config.schema import Config
from rcnn_cli.config.validate import MIRRORING
from rcnn_cli.data.checks.boxes import scoring_limit, warn_of_detection_limit
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.checks.pixel_range import warn_of_levels, with_pixel_range
from rcnn_cli.data.dataset import Dataset
from rcnn_cli.data.fit_keypoints import with_skeleton
from rcnn_cli.data.fit_recipe import needs_tiles, small_size, with_fitted_recipe
from rcnn_cli.data.splits.assign import Data
from rcnn_cli.messages import InputError, counted, first_few, log

_SMALLEST_FOUND = 10  # pixels


def fitted_to(train: Dataset, config: Config, request: Request) -> Config:
    config = with_pixel_range(with_class_count(config, request, train), train)
    config = _with_sides_kept(config, request, train)
    config = with_fitted_recipe(updated(with_skeleton(config, train), {"TRAINED_SIZE": ()}), train)
    return _with_limits(_with_trained_size(config, train), request, train)


def _with_sides_kept(config: Config, request: Request, train: Dataset) -> Config:
    """Turn off the mirroring that the user did not ask for, if it would teach `turn_left` as `turn_right`."""
    names = {name.casefold(): name for name in train.classes}
    twins = {name: "right".join(part.replace("right", "left") for part in name.split("left")) for name in names}
    pairs = [f"{names[name]} into {names[twin]}" for name, twin in twins.items() if name < twin and twin in names]
    if not pairs:
        return config
    fact, on = f"A mirror turns {first_few(pairs, 3)}", [name for name in MIRRORING if flatten(config)[name]]
    given = set(request.cli_overrides).union(*request.files[request.recipe_depth() :])
    if asked := [name for name in on if name in given]:
        log.warning(f"{fact}, but their labels stay. If those go by the side, turn off {' and '.join(asked)}.")
    if unasked := [name for name in on if name not in given]:
        log.info(f"{fact}, so {' and '.join(unasked)} is turned off. To mirror the images anyway, set it to True.")
    return updated(config, dict.fromkeys(unasked, False))


def _with_trained_size(config: Config, train: Dataset) -> Config:
    """That of the median picture by area, so that a model can tell when it is given a far larger one."""
    sizes = train.images.sizes[np.argsort(train.images.sizes.prod(1))]
    usual = [config.TILE] * 2 if config.is_tiled else sorted(sizes[len(sizes) // 2].tolist()) if len(sizes) else []
    return updated(config, {"TRAINED_SIZE": usual})


def warn_of_misfit(data: Data, config: Config, findings: Findings) -> None:
    """Warn of images that the fitted `config` still does not suit: too many objects, or another pixel range."""
    for dataset in (data.train, data.val):
        warn_of_detection_limit(dataset, scoring_limit(dataset, config), findings)
        warn_of_levels(config, dataset, findings)
    train, scale = data.train.without_crowds(), max(config.TRAIN.SCALES)
    if len(train.objects) and config.TILE < 0 and needs_tiles(train, scale, _SMALLEST_FOUND, config):
        what = f"resizing leaves its small objects {small_size(train, scale, config):.0f} pixels wide"
        findings.add("warning", train.source, f"{what}, and few of those will be found. Add --tile {scale}.")


def with_class_count(config: Config, request: Request, train: Dataset) -> Config:
    count = len(train.classes) + 1
    given = config.MODEL.NUM_CLASSES
    if given not in (-1, count):
        fact = (
            f"MODEL.NUM_CLASSES is {given}, but the data has {counted(count - 1, 'class')} and the background, "
            f"which make {count}"
        )
        if "MODEL.NUM_CLASSES" in request.cli_overrides:
            raise InputError(f"{fact}. Leave it out: the data decides.")
        log.info(f"{fact}. Using that.")
    return updated(config, {"MODEL.NUM_CLASSES": count})


def _with_limits(config: Config, request: Request, train: Dataset) -> Config:
    """Raise the per-image limits to suit `train`, except those that the user set.

    `FIT_LIMITS` is then switched off, so that repeating the run from its saved config uses the same limits.
    """
    if not config.FIT_LIMITS:
        return config
    counts = _object_counts(train.without_crowds(), config)
    outright = request.given_after("FIT_LIMITS")
    raised = {name: value for name, value in raised_limits(config, counts).items() if name not in outright}
    if raised:
        what = "tiles" if config.is_tiled else "images"
        listed = ", ".join(f"{name} {value}" for name, value in raised.items())
        log.info(f"To suit {what} of up to {counted(max(counts), 'object')}, using {listed}.")
    return updated(config, raised | {"FIT_LIMITS": False})


def _object_counts(train: Dataset, config: Config) -> list[int]:
    """The number of objects in each image, or in each cell of a grid of tiles that has any."""
    if not config.is_tiled:
        return list(train.object_counts().tolist())
    corners = train.images.corners(train.objects.boxes_xywh, train.objects.images)
    cells = np.column_stack([train.objects.images, (corners[:, :2] + corners[:, 2:]) // (2 * config.TILE)])
    return list(np.unique(cells, axis=0, return_counts=True)[1].tolist())
