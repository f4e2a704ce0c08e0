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
from rcnn_cli.config.schema import Config
from rcnn_cli.config.validate import check_consistency

# Keys that another can set once the size of the data is known. Giving one outright switches the other off.
RELATIVE = {
    "SOLVER.MAX_ITER": "SOLVER.EPOCHS",
    "SOLVER.STEPS": "SOLVER.STEP_FRACTIONS",
    "SOLVER.WARM_UP_ITERS": "SOLVER.WARM_UP_FRACTION",
    "TEST.EVAL_PERIOD": "TEST.EVAL_COUNT",
}
# The key of an image's shorter side, and that of the cap on its longer one.
_CAPS = {"TRAIN.SCALES": "TRAIN.MAX_SIZE", "TEST.SCALE": "TEST.MAX_SIZE"}


class Request(NamedTuple):
    """What the user asked for, kept in layers because weights overrule the files and not the command line."""

    files: tuple[Settings, ...]
    cli_overrides: Settings

    def in_files(self, name: str) -> bool:
        return any(name in layer for layer in self.files)

    def given_after(self, name: str) -> set[str]:
        """The keys that the command line sets, or a file that is laid over the last one to set `name`."""
        later = takewhile(lambda layer: name not in layer, reversed(self.files))
        return set(self.cli_overrides).union(*later)

    def implied(self) -> set[str]:
        """The keys whose values the user did not write: caps that grew with a scale."""
        written, built = ChainMap(self.cli_overrides, *reversed(self.files)), flatten(self.build())
        return {cap for cap in _CAPS.values() if built[cap] != written.get(cap, KEYS[cap].default)}

    def build(self, *between: Settings) -> Config:
        return build(*self.files, *between, self.cli_overrides)


def build(*layers: Settings) -> Config:
    """Lay each of `layers` over the one before it, and all of them over the defaults."""
    settings: Settings = {}
    for layer in layers:
        if "SOLVER.EPOCHS" in layer:  # whoever asks for two epochs expects two
            settings.pop("SOLVER.MIN_ITER", None)
        settings |= _grown_caps(settings, layer) | layer
        settings |= {relative: KEYS[relative].default for outright, relative in RELATIVE.items() if outright in layer}
    conventions = CONVENTIONS[settings.get("MODEL.CONVENTIONS", KEYS["MODEL.CONVENTIONS"].default)]
    settings = _without_superseded(conventions.defaults | settings)
    if settings.get("MODEL.FASTER_RCNN") or settings.get("MODEL.RPN_ONLY"):
        settings["RPN.RPN_ON"] = True
    if settings.get("RPN.RPN_ON") or settings.get("RETINANET.RETINANET_ON"):
        settings["TEST.PRECOMPUTED_PROPOSALS"] = False
    values = {name: checked(name, value, "In the config") for name, value in settings.items()}
    unread = [(name, value) for name, default in UNREAD.items() if (value := values.pop(name, default)) != default]
    config = msgspec.convert(nest(values) | {"unread": unread}, Config)
    check_consistency(config)
    return config


def _grown_caps(below: Settings, layer: Settings) -> Settings:
    """A layer that raises a scale raises its cap in proportion, or the old cap would undo that.

    The lowest layer does not, so a file of Detectron's means what it meant.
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
    """The layer that builds `config` again."""
    return _without_superseded(flatten(config))


def _without_superseded(settings: Settings) -> Settings:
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
