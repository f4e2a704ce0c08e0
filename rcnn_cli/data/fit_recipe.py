"""The picture size, tiles, crop and anchors that suit the objects. The config's FIT section asks for them."""

import math

import numpy as np

from rcnn_cli.config.architectures import ANCHOR_KEYS, anchor_kind
from rcnn_cli.config.keys import Settings
from rcnn_cli.config.merge import updated
from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array, Dataset
from rcnn_cli.data.loading.transforms import training_resize
from rcnn_cli.messages import log

_STEP = 32  # pixels; a canvas is padded to a multiple of this anyway
_SMALL, _LARGE = 0.25, 0.9  # the quantiles of size that count as a small object and as a large one
_RAREST = 0.01  # a class with a smaller share of the objects has no say
_ROOM = 1.25  # a crop's side, over a large object's
_WORTH_TILES = 1.4  # tiles must make the objects this many times as large
_ANCHOR_STRIDES = (2, 6)  # the least and the most that the finest anchor spans


def with_fitted_recipe(config: Config, train: Dataset) -> Config:
    """Each choice sets its keys outright, so that the run's saved config repeats it."""
    train = train.without_crowds()
    fit, chosen = config.FIT, Settings()
    if not len(train.objects):
        return config
    scale = max(config.TRAIN.SCALES)
    if fit.OBJECT_SIDE and config.TILE < 0 and needs_tiles(train, fit.SCALES[1], fit.OBJECT_SIDE / 2, config):
        scale = fit.SCALES[1]
        log.info(
            f"Resizing whole pictures would leave their small objects {small_size(train, scale, config):.0f} pixels "
            f"wide. So this model learns and detects on tiles of {scale} pixels, at the pictures' own scale."
        )
        chosen |= {"TILE": scale, "TRAIN.SCALES": (scale,), "TEST.SCALE": scale}
        config = updated(config, {"TILE": scale})
    elif fit.OBJECT_SIDE:
        small = small_size(train, fit.SCALES[1], config)
        enough = int(np.clip(_STEP * round(fit.SCALES[1] * fit.OBJECT_SIDE / max(small, 1) / _STEP), *fit.SCALES))
        scale = fit.SCALES[1] if config.MODEL.MASK_ON else enough  # an outline gains from detail that a box does not
        chosen |= {"TRAIN.SCALES": (scale,), "TEST.SCALE": scale}
    sides = _sides(train, scale, config)
    if fit.CROP:
        chosen["AUGMENT.CROP"] = max(fit.CROP, _STEP * math.ceil(_ROOM * np.quantile(sides.max(1), _LARGE) / _STEP))
    if fit.ANCHORS and anchor_kind(config) != "RPN" and not config.stored_proposals:
        chosen |= _anchors(sides, train.objects.labels, config)
    if chosen:
        listed = ", ".join(f"{name} {value}" for name, value in chosen.items())
        log.info(f"To suit the objects' sizes, using {listed}.")
    return updated(config, chosen | {"TRAIN.MAX_SIZE": config.TRAIN.MAX_SIZE, "TEST.MAX_SIZE": config.TEST.MAX_SIZE})


def small_size(train: Dataset, scale: int, config: Config) -> float:
    """The side of a small object, once its image is resized to a shorter side of `scale`."""
    return _small_size(_sides(train, scale, config), train.objects.labels, _SMALL)


def needs_tiles(train: Dataset, scale: int, least_side: float, config: Config) -> bool:
    """Return True if resizing leaves the small objects under `least_side`, and well under their own size."""
    as_they_are = updated(config, {"TILE": scale, "TRAINED_SIZE": ()}) if scale >= _STEP else config
    resized = small_size(train, scale, config)
    return not config.stored_proposals and resized < min(
        least_side, small_size(train, scale, as_they_are) / _WORTH_TILES
    )


def _sides(train: Dataset, scale: int, config: Config) -> Array:
    """The width and height [N, 2] of each object, once its image is resized to a shorter side of `scale`."""
    resize = training_resize(train.images.sizes, scale, config)
    sides: Array = train.objects.boxes_xywh[:, 2:] * (train.images.box_scales * resize.scale)[train.objects.images]
    return sides.clip(min=1e-3)


def _small_size(sides: Array, labels: Array, quantile: float) -> float:
    """That quantile of the objects' sizes, or a class's median if it is less, since AP counts every class alike."""
    sizes = np.sqrt(sides.prod(1))
    common = np.flatnonzero(np.bincount(labels) >= _RAREST * len(labels))
    return float(min([np.quantile(sizes, quantile), *(np.median(sizes[labels == label]) for label in common)]))


def _anchors(sides: Array, labels: Array, config: Config) -> Settings:
    """The finest anchor suits the small objects, and the three ratios the flat, the usual and the tall thirds."""
    stride, are_turned = 2**config.FPN.RPN_MIN_LEVEL, config.AUGMENT.QUARTER_TURNS
    size = round(float(np.clip(_small_size(sides, labels, _SMALL / 2), *np.multiply(_ANCHOR_STRIDES, stride))))
    logs = np.log(sides[:, 1] / sides[:, 0])
    flat, usual, tall = np.exp(np.quantile(np.r_[logs, -logs] if are_turned else logs, [1 / 6, 1 / 2, 5 / 6]))
    spread = np.clip([min(flat, usual / 1.5), usual, max(tall, usual * 1.5)], 0.1, 10)
    of_size, of_ratios = ANCHOR_KEYS[anchor_kind(config)]
    in_strides = config.RETINANET.RETINANET_ON
    return {of_size: size / stride if in_strides else size, of_ratios: tuple(spread.round(2).tolist())}
