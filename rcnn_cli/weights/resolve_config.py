"""The final config: what the user asked for, with what the data and the weights decide."""

from rcnn_cli.config.keys import Settings, checked, flatten
from rcnn_cli.config.merge import Request, build, fit_schedule, settings_of, updated
from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Dataset
from rcnn_cli.data.fit_config import fitted_to
from rcnn_cli.data.formats.coco import normalised_id
from rcnn_cli.data.loading.sampler import visits_of
from rcnn_cli.data.sources.locate import absolute_data_paths
from rcnn_cli.messages import InputError, first_few, log
from rcnn_cli.weights.checkpoint import LOCAL_KEYS
from rcnn_cli.weights.inherit_config import (
    KIND,
    OF_SKELETON,
    OF_TESTING,
    OPTIONAL_HEADS,
    inherited_settings,
    is_of_network,
)
from rcnn_cli.weights.types import PREPROCESSING_KEYS, Classes, Weights

_NOT_OF_SCORES = (*LOCAL_KEYS, "TEST.EVAL_PERIOD", "TEST.EVAL_COUNT")


def with_weights(request: Request, weights: Weights | None) -> Config:
    """Build the config for training from `weights`.

    The weights override config files on architecture and preprocessing, and the command line overrides both.
    """
    asked = request.build()
    if weights is None:
        return asked
    implied_settings = weights.implied_settings
    if weights.origin == "Detectron" and (asked.MODEL.CONVENTIONS, asked.PIXEL_ORDER) == ("detectron", "BGR"):
        # Detectron's weights do not record their preprocessing, so a config written for them knows better.
        implied_settings = {
            name: value
            for name, value in implied_settings.items()
            if not (name in PREPROCESSING_KEYS and request.in_files(name))
        }
    implied_settings = inherited_settings(weights, request) | implied_settings
    config = request.build(implied_settings)
    before, after = flatten(asked), flatten(config)
    if changed := [f"{name} {_bare(after[name])}" for name in implied_settings if before[name] != after[name]]:
        log.info(f"To suit the weights, using {', '.join(changed)}. The command line can overrule that.")
    _warn_if_overruled(weights.implied_settings, after, weights)
    return config


def _warn_if_overruled(implied_settings: Settings, settings: Settings, weights: Weights) -> None:
    for name, value in implied_settings.items():
        if checked(name, value, weights.source) != settings[name]:
            log.warning(
                f"{name} is set to {_bare(settings[name])}, but weights like {weights.source} are made with "
                f"{_bare(value)}."
            )


def _bare(value: object) -> object:
    """`PIXEL_MEANS` without the two outer brackets that Detectron gives it."""
    return value[0][0] if isinstance(value, tuple) and value and isinstance(value[0], tuple) else value


def with_data(config: Config, request: Request, train: Dataset) -> Config:
    config = updated(fitted_to(train, config, request), absolute_data_paths(config))
    return fit_schedule(config, len(visits_of(train.images.sizes, config)))


def classes_of(train: Dataset) -> Classes:
    ids = train.category_ids()
    return Classes(train.classes, tuple(normalised_id(ids[name]) for name in train.classes))


def for_inference(request: Request, weights: Weights) -> Config:
    """Build the config for running `weights`.

    Our own weights always determine the architecture. For weights of another origin, a config file does, if one is
    given.
    """
    if not weights.is_detector:
        raise InputError(f"{weights.source} is only a body. Train a detector from it with TRAIN.WEIGHTS.")
    if weights.graph:
        return _as_exported(request, weights)
    count = {"MODEL.NUM_CLASSES": len(weights.classes.names) + 1}
    if weights.origin != "rcnn" and request.files:
        config, own = updated(with_weights(request, weights), count), flatten(build(*weights.config))
        return config if config.KRCNN.NAMES else updated(config, {name: own[name] for name in OF_SKELETON})
    stated = settings_of(build(*request.files))  # without what a recipe leaves to the training data
    files = [
        {
            name: value
            for name, value in layer.items()
            if value != () and (name, value) != ("TILE", -1) and name in stated and not _is_the_models_own(name)
        }
        for layer in request.files
    ]
    config = build(*weights.config, *files, weights.implied_settings, request.cli_overrides, count)
    settings = flatten(config)
    _warn_if_overruled(weights.implied_settings, settings, weights)
    if request.files:
        _tell_what_is_taken(request, weights, settings)
    return config


def _as_exported(request: Request, weights: Weights) -> Config:
    """An ONNX file has every setting built in, so a request may only say where the data lies."""
    layers, of_data = (*request.files, request.cli_overrides), (*LOCAL_KEYS, "SKIP_MISSING_IMAGES")
    config = build(*weights.config, *({name: layer[name] for name in of_data if name in layer} for layer in layers))
    settings = flatten(config)
    if fixed := [name for name, value in request.cli_overrides.items() if settings.get(name, value) != value]:
        raise InputError(f"An ONNX file has {first_few(fixed)} built in. Give that to `rcnn export` instead.")
    if request.files:
        log.info(f"{weights.source} has its settings built in, so the config only says where the data is.")
    return config


def _tell_what_is_taken(request: Request, weights: Weights, settings: Settings) -> None:
    own, asked = flatten(build(*weights.config, request.cli_overrides)), flatten(request.build())
    kind = (*KIND, *OPTIONAL_HEADS.values())
    if others := [f"{name} {asked[name]}" for name in kind if request.in_files(name) and asked[name] != own[name]]:
        log.warning(f"--cfg describes another network ({first_few(others)}), but {weights.source} brings its own.")
    of_testing = [name for name in own if name.startswith(("TEST.", *OF_TESTING)) and name not in _NOT_OF_SCORES]
    if taken := [f"{name} {settings[name]}" for name in of_testing if settings[name] != own[name]]:
        log.info(f"From --cfg, in place of the model's own: {first_few(taken, 12)}.")


def _is_the_models_own(name: str) -> bool:
    return is_of_network(name) or name.startswith(("PIXEL_RANGE", "FIT.", "TRAINED_SIZE"))
