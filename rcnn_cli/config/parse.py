"""Settings from YAML files and from the command line."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from rcnn_cli.config.detectron_compat import DEPRECATED
from rcnn_cli.config.keys import KEYS, SECTIONS, Settings, checked
from rcnn_cli.files.paths import expand_home
from rcnn_cli.files.read import read_bytes
from rcnn_cli.messages import InputError, log

MAX_YAML_BYTES = 1 << 20
MAX_YAML_VALUES = 100_000  # with every alias written out
MAX_BASES = 32
RUN, RUN_CONFIG = "run.json", "config.yaml"
# The shipped configs for a user's own data. Their network is only a default, which other starting weights replace.
RECIPES = ("finetune", "finetune_small", "finetune_fast", "finetune_resnet", "finetune_resnet_small")

_CHECKOUT = Path(__file__).parents[2]
SHIPPED = _CHECKOUT / "configs" if (_CHECKOUT / "pyproject.toml").exists() else Path(__file__).parent / "shipped"


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}


def shipped_summaries() -> dict[str, str]:
    """Return the comment on the first line of each shipped config, by the config's name."""
    return {
        name: path.read_text("utf-8").partition("\n")[0].removeprefix("# ") for name, path in shipped_configs().items()
    }


def read_layers(source: str) -> list[Settings]:
    """Return the settings of a config file, a run or a shipped config, preceded by those of its `_BASE_` chain."""
    files = [_find(source, Path(), "--cfg")]
    layers = [_read_file(files[0])]
    while (base := layers[0].pop("_BASE_", None)) is not None:
        path = _find(str(base), files[-1].parent, f"{files[-1]}: _BASE_", files[-1])
        if len(files) > MAX_BASES or any(path.samefile(earlier) for earlier in files):
            raise InputError(
                f"_BASE_ goes in a circle or over {MAX_BASES} deep: {' -> '.join(map(str, [*files, path]))}"
            )
        files.append(path)
        layers.insert(0, _read_file(path))
    return layers


def read_overrides(words: Sequence[str]) -> Settings:
    """Parse command-line overrides, each written as `KEY VALUE` or `KEY=VALUE`."""
    settings: Settings = {}
    remaining = iter(words)
    for word in remaining:
        name, equals, text = word.partition("=")
        if name not in KEYS and not equals and Path(word).exists():
            raise InputError(f"{word} is not a config key. Data goes after --data, and a config after --cfg.")
        value = text if equals else next(remaining, None)
        if value is None and name in KEYS:
            raise InputError(f"The override {name} has no value. Write `{name} VALUE`.")
        settings |= _setting(name, value, "On the command line")
    return settings


def _find(source: str, folder: Path, origin: str, referrer: Path | None = None) -> Path:
    path = folder / expand_home(source)
    shipped = shipped_configs()
    name = source.removesuffix(".yaml")
    if name not in shipped and (path / RUN_CONFIG).is_file():
        return path / RUN_CONFIG
    # A user's finetune.yaml may well say `_BASE_: finetune`, and does not mean itself.
    if path.is_file() and not (name in shipped and path == referrer):
        return path
    if name not in shipped:
        raise InputError(f"{origin} {source} is not a file, a run's folder or a shipped config ({', '.join(shipped)}).")
    return shipped[name]


def _read_file(path: Path) -> Settings:
    settings: Settings = {}
    try:
        loader = yaml.SafeLoader(read_bytes(path, MAX_YAML_BYTES))
        for name, node in _entries(parsed(loader), "", path):
            origin = f"{path}, line {node.start_mark.line + 1}"
            value = loader.construct_object(node, deep=True)
            entry = {name: value} if name == "_BASE_" else _setting(name, value, origin)
            if name in settings and settings[name] != entry[name]:
                raise InputError(f"{origin}: {name} is set twice, to different values. Remove one.")
            settings |= entry
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to be a config.") from error
    except (yaml.YAMLError, ValueError) as error:
        reason = str(error).replace('"<byte string>"', path.name)
        reason += "\nIndent with spaces: YAML takes no tabs." * ("'\\t'" in reason)
        raise InputError(f"{path} is not valid YAML: {reason}") from error
    if not settings:
        raise InputError(f"{path} is empty: it sets no key. A config usually starts with `_BASE_: finetune`.")
    return settings


def parsed(loader: yaml.SafeLoader | yaml.BaseLoader) -> yaml.Node | None:
    """Return the root node of a YAML document, or raise ValueError if it is too large with its aliases expanded.

    A few lines of aliases can stand for billions of values, so they are counted before any is built.
    """
    waiting = [root := loader.get_single_node()]
    for node in waiting:
        if isinstance(node, yaml.CollectionNode):
            waiting += chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        if len(waiting) > MAX_YAML_VALUES:
            raise ValueError(f"with its aliases written out it has over {MAX_YAML_VALUES:,} values, which is the limit")
    return root


def _entries(node: yaml.Node | None, prefix: str, path: Path) -> Iterator[tuple[str, yaml.Node]]:
    """Yield (dotted key, value node) for each setting.

    This walks the nodes, since loading a dict would let a second `SOLVER:` silently replace the first.
    """
    if node is None or node.tag.endswith(":null"):
        return
    if not isinstance(node, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
        raise InputError(f"{path}, line {node.start_mark.line + 1}: expected `KEY: value` lines here.")
    for key, value in node.value:
        name = prefix + key.value
        if key.value == "<<":
            raise InputError(
                f"{path}, line {key.start_mark.line + 1}: `<<` is not read. Write the keys out, or use _BASE_."
            )
        if name in SECTIONS:
            yield from _entries(value, name + ".", path)
        else:
            yield name, value


def _setting(name: str, value: Any, origin: str) -> Settings:
    if name in DEPRECATED:
        log.warning(f"{origin}: {name} is a retired key of Detectron's, and has no effect.")
        return {}
    return {name: checked(name, value, origin)}
