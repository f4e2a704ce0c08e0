"""From layers of settings to a `Config`, and back to YAML."""

import math
from collections import ChainMap
from itertools import takewhile
from typing import NamedTuple

import msgspec
import yaml

from rcnn_cli.config.conventions import CONVENTIONS
from rcnn_cli.config.detectron_compat import UNREAD
from rcnn_cli.config.fields import MOST_PIXELS
from rcnn_cli.config.keys import KEYS, Settings, checked, flatten, nest
from rcnn_cli.config.parse import RECIPES, read_layers
from rcnn_cli.config.schema import Config
from rcnn_cli.config.validate import check_consistency

# Each key that the data may decide, and the relative key that computes it once the data is known. Setting the first
# directly switches the second off.
RELATIVE = {
    "SOLVER.MAX_ITER": "SOLVER.EPOCHS",
    "SOLVER.STEPS": "SOLVER.STEP_FRACTIONS",
    "SOLVER.WARM_UP_ITERS": "SOLVER.WARM_UP_FRACTION",
    "TEST.EVAL_PERIOD": "TEST.EVAL_COUNT",
    "TRAIN.SCALES": "FIT.OBJECT_SIDE",
    "TEST.SCALE": "FIT.OBJECT_SIDE",
    "AUGMENT.CROP": "FIT.CROP",
    "FPN.RPN_ANCHOR_START_SIZE": "FIT.ANCHORS",
    "FPN.RPN_ASPECT_RATIOS": "FIT.ANCHORS",
    "RETINANET.ANCHOR_SCALE": "FIT.ANCHORS",
    "RETINANET.ASPECT_RATIOS": "FIT.ANCHORS",
}
# The key of an image's shorter side, and that of the cap on its longer one.
_CAPS = {"TRAIN.SCALES": "TRAIN.MAX_SIZE", "TEST.SCALE": "TEST.MAX_SIZE"}


class Request(NamedTuple):
    """The settings that the user gave, from config files and from the command line.

    They are kept apart because settings implied by the weights override the files, but not the command line.
    """

    files: tuple[Settings, ...]
    cli_overrides: Settings

    def in_files(self, name: str) -> bool:
        return any(name in layer for layer in self.files)

    def given_after(self, name: str) -> set[str]:
        """Return the keys set on the command line, or in a file layered above the last file that sets `name`."""
        later = takewhile(lambda layer: name not in layer, reversed(self.files))
        return set(self.cli_overrides).union(*later)

    def implied(self) -> set[str]:
        """Return the `MAX_SIZE` keys that were raised along with a scale, and not by the user (see `_grown_caps`)."""
        written, built = ChainMap(self.cli_overrides, *reversed(self.files)), flatten(self.build())
        return {cap for cap in _CAPS.values() if built[cap] != written.get(cap, KEYS[cap].default)}

    def recipe_depth(self) -> int:
        """How many of the lowest layers are those of one of the shipped `RECIPES`."""
        shipped = (tuple(read_layers(name)) for name in RECIPES)
        return max((len(layers) for layers in shipped if self.files[: len(layers)] == layers), default=0)

    def over_recipe(self, layer: Settings) -> "Request":
        """With a `layer` that overrules the shipped recipe, if there is one, and nothing of the user's."""
        depth = self.recipe_depth()
        return self._replace(files=(*self.files[:depth], layer, *self.files[depth:])) if depth else self

    def build(self, *between: Settings) -> Config:
        return build(*self.files, *between, self.cli_overrides)


def build(*layers: Settings) -> Config:
    """Build a validated `Config` from the defaults and `layers`, each of which overrides those before it."""
    settings: Settings = {}
    for layer in layers:
        if "SOLVER.EPOCHS" in layer:  # an inherited minimum must not lengthen the run that this layer asks for
            settings.pop("SOLVER.MIN_ITER", None)
        layer = _with_both_scales(layer) if settings.get("FIT.OBJECT_SIDE") else layer
        settings |= _grown_caps(settings, layer) | layer
        settings |= {relative: KEYS[relative].default for outright, relative in RELATIVE.items() if outright in layer}
    conventions = CONVENTIONS[settings.get("MODEL.CONVENTIONS", KEYS["MODEL.CONVENTIONS"].default)]
    settings = without_superseded(conventions.defaults | settings)
    if settings.get("MODEL.FASTER_RCNN") or settings.get("MODEL.RPN_ONLY"):
        settings["RPN.RPN_ON"] = True
    if settings.get("RPN.RPN_ON") or settings.get("RETINANET.RETINANET_ON"):
        settings["TEST.PRECOMPUTED_PROPOSALS"] = False
    values = {name: checked(name, value, "In the config") for name, value in settings.items()}
    unread = [(name, value) for name, default in UNREAD.items() if (value := values.pop(name, default)) != default]
    config = msgspec.convert(nest(values) | {"unread": unread}, Config)
    check_consistency(config)
    return config


def _with_both_scales(layer: Settings) -> Settings:
    """Where the data would have decided both, a layer that gives one scale means it for training and for testing."""
    if "TRAIN.SCALES" in layer:
        return {"TEST.SCALE": max(checked("TRAIN.SCALES", layer["TRAIN.SCALES"], "In the config"))} | layer
    return {"TRAIN.SCALES": (layer["TEST.SCALE"],)} | layer if "TEST.SCALE" in layer else layer


def _grown_caps(below: Settings, layer: Settings) -> Settings:
    """Where `layer` raises a scale, return its `MAX_SIZE` raised in proportion, since the old cap would undo that.

    The lowest layer is exempt, so that a Detectron config file keeps its meaning.
    """

    def largest(settings: Settings, name: str) -> int:
        value = checked(name, settings.get(name, KEYS[name].default), "In the config")
        return int(max(value) if isinstance(value, tuple) else value)

    return {
        cap: min(MOST_PIXELS, round(largest(below, cap) * largest(layer, scale) / largest(below, scale)))
        for scale, cap in _CAPS.items()
        if below and scale in layer and largest(layer, scale) > largest(below, scale)
    }


def settings_of(config: Config) -> Settings:
    """Return the settings from which `build` reproduces `config`."""
    return without_superseded(flatten(config))


def without_superseded(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if not (name in RELATIVE and settings.get(RELATIVE[name]))}


def updated(config: Config, changes: Settings) -> Config:
    return build(settings_of(config), changes)


def fit_schedule(config: Config, image_count: int) -> Config:
    """Turn epochs and shares of the run into iterations."""
    solver, test = config.SOLVER, config.TEST
    by_epochs = max(solver.MIN_ITER, math.ceil(solver.EPOCHS * image_count / config.batch_size))
    length = by_epochs if solver.EPOCHS else solver.MAX_ITER
    return updated(
        config,
        {
            "SOLVER.MAX_ITER": length,
            "SOLVER.STEPS": tuple(round(share * length) for share in solver.STEP_FRACTIONS) or solver.STEPS,
            "SOLVER.WARM_UP_ITERS": math.ceil(solver.WARM_UP_FRACTION * length) or solver.WARM_UP_ITERS,
            "TEST.EVAL_PERIOD": math.ceil(length / test.EVAL_COUNT) if test.EVAL_COUNT else test.EVAL_PERIOD,
        },
    )


class _Dumper(yaml.SafeDumper):
    """Writes each list on one line, and in full even where two keys share it."""

    def ignore_aliases(self, data: object) -> bool:
        return True


_Dumper.add_representer(tuple, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True))


def to_yaml(config: Config) -> str:
    return yaml.dump(nest(settings_of(config)), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
