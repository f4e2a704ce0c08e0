"""The config that Detectron saved in a checkpoint: YAML with Python tags, which are read here as plain data."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import yaml

from rcnn_cli.config.keys import SECTIONS, Settings, checked
from rcnn_cli.config.parse import MAX_YAML_BYTES, parsed
from rcnn_cli.messages import InputError
from rcnn_cli.weights.checkpoint import LOCAL_KEYS
from rcnn_cli.weights.types import NETWORK_SECTIONS


class _Loader(yaml.SafeLoader):
    """Builds no Python object, whatever the tag."""


def _plain(loader: _Loader, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node, deep=True)
    if not isinstance(node, yaml.MappingNode):
        return node.value
    fields = loader.construct_mapping(node, deep=True)
    if tag.endswith("_reconstruct"):  # PIXEL_MEANS, as a NumPy array
        return np.frombuffer(fields["state"][-1]).tolist()
    return fields.get("dictitems", fields)


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _plain)


def saved_settings(text: object) -> Settings:
    """Return the settings in a checkpoint's saved config that affect what the network computes.

    Retired keys are skipped.
    """
    tree = text
    if isinstance(text, str | bytes) and len(text) <= MAX_YAML_BYTES:
        with suppress(yaml.YAMLError, ValueError, LookupError, TypeError, RecursionError):
            loader = _Loader(text)
            tree = (root := parsed(loader)) and loader.construct_object(root, deep=True)
    if not isinstance(tree, dict) or not tree:
        return {}
    settings: Settings = {"MODEL.BBOX_REG_WEIGHTS": (1.0, 1.0, 1.0, 1.0)}  # what models from before that key used
    for name, value in _leaves(tree, ""):
        if name.startswith((*NETWORK_SECTIONS, "TEST.", "PIXEL_MEANS")) and name not in LOCAL_KEYS:
            with suppress(InputError):
                settings[name] = checked(name, value, "")
    return settings


def _leaves(tree: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if f"{prefix}{key}" in SECTIONS and isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
