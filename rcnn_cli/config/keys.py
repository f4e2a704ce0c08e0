"""The schema as a flat table of dotted keys, and the check of one key and its value against it."""

import ast
import difflib
import os
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import msgspec
from msgspec import inspect

from rcnn_cli.config.detectron_compat import RENAMED, UNREAD
from rcnn_cli.config.fields import Section
from rcnn_cli.config.schema import Config
from rcnn_cli.messages import InputError

Settings = dict[str, Any]  # dotted key -> value
_LARGEST_FLOAT = 3e38  # what float32 holds


@dataclass(frozen=True)
class Key:
    annotation: Any
    default: Any

    @cached_property  # which takes msgspec longer than checking a value
    def kind(self) -> inspect.Type:
        return _bare(inspect.type_info(self.annotation))

    @property
    def description(self) -> str:
        info = inspect.type_info(self.annotation)
        return str((info.extra_json_schema or {})["description"]) if isinstance(info, inspect.Metadata) else ""


def _leaves(section: Section, prefix: str = "") -> Iterator[tuple[str, Key]]:
    for name, annotation in _annotations(type(section)).items():
        value = getattr(section, name)
        if isinstance(value, Section):
            yield from _leaves(value, f"{prefix}{name}.")
        elif name.isupper():
            yield prefix + name, Key(annotation, value)


@cache
def _annotations(section: type[Section]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(section)}


KEYS = dict(_leaves(Config())) | {name: Key(type(default), default) for name, default in UNREAD.items()}
SECTIONS = {key.rpartition(".")[0] for key in KEYS} - {""}
NO_AUGMENTATION = {name: key.default for name, key in KEYS.items() if name.startswith("AUGMENT.")}


def flatten(config: Config) -> Settings:
    return {name: key.default for name, key in _leaves(config)} | UNREAD | dict(config.unread)


def nest(settings: Settings) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in settings.items():
        *sections, last = name.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[last] = value
    return tree


def checked(name: str, given: object, origin: str) -> Any:
    """Convert `given` to the type of the key `name`.

    An unknown key or an invalid value raises `InputError`, with a message that starts with `origin`.
    """
    if name not in KEYS:
        raise InputError(f"{origin}: {_why_unknown(name)}")
    key = KEYS[name]
    with suppress(msgspec.ValidationError):
        value = msgspec.convert(_shaped(_literal(_builtin(given), key.kind), key.kind), key.annotation, strict=False)
        if fault := _unusable(value, 1 << (64 if name == "RNG_SEED" else 63)):
            raise InputError(f"{origin}: {name} must be {fault}, not {reprlib.repr(given)}.")
        return value
    raise InputError(f"{origin}: {name} must be {allowed(key.kind)}, not {reprlib.repr(given)}.")


def _why_unknown(name: str) -> str:
    if name in RENAMED:
        return f"{name} was renamed. Use {RENAMED[name]}."
    if name in SECTIONS:
        return f"{name} is a section. Set one of its keys, such as {next(k for k in KEYS if k.startswith(name + '.'))}."
    names = [*KEYS, *SECTIONS]
    misplaced = [key for key in names if key.rpartition(".")[2] == name.upper().rpartition(".")[2]]
    nearest = difflib.get_close_matches(name.upper(), misplaced or names, n=1, cutoff=0 if misplaced else 0.6)
    return f"unknown key {name}. " + (f"Did you mean {nearest[0]}?" if nearest else "`rcnn config` lists them all.")


def _builtin(value: object) -> object:
    """Turn the paths and NumPy numbers that a Python caller may pass into plain strings, numbers and lists."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [*map(_builtin, value)] if isinstance(value, list) else (*map(_builtin, value),)
    return value.tolist() if hasattr(value, "tolist") else value


def _literal(value: object, kind: inspect.Type) -> object:
    """Parse a string as a Python literal where possible, as Detectron does, so that `(800,)` and `1e-4` work."""
    parsed = value
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            parsed = ast.literal_eval(value.strip())
        if parsed is value and isinstance(kind, inspect.VarTupleType) and value.startswith("[") and value.endswith("]"):
            parsed = [item.strip() for item in value[1:-1].split(",")]  # names without their quotes
    if isinstance(kind, inspect.StrType) and not isinstance(parsed, str) and not isinstance(value, list | dict):
        return "" if value is None else str(value)
    return parsed


def _shaped(value: object, kind: inspect.Type) -> object:
    """Supply outer brackets that were left out: `SCALES 800`, or three `PIXEL_MEANS` in a flat list."""
    missing, inner = 0, value
    while isinstance(kind, inspect.VarTupleType | inspect.TupleType):
        kind = _bare(kind.item_type if isinstance(kind, inspect.VarTupleType) else kind.item_types[0])
        if not isinstance(inner, list | tuple):
            missing += 1
        elif inner:
            inner = inner[0]
    for _ in range(missing):
        value = (value,)
    return value


def _unusable(value: object, int_limit: int) -> str:
    """Return the requirement that `value` breaks if no tensor or path could hold it, or else an empty string."""
    match value:
        case tuple():
            return next(filter(None, (_unusable(item, int_limit) for item in value)), "")
        case int() if abs(value) >= int_limit:
            return f"smaller than {int_limit:.2g}"
        case float() if not abs(value) <= _LARGEST_FLOAT:
            return f"a number no larger than {_LARGEST_FLOAT:g}"
        case str() if "\0" in value:
            return "text without a null character"
    return ""


def _bare(kind: inspect.Type) -> inspect.Type:
    return kind.type if isinstance(kind, inspect.Metadata) else kind


def allowed(kind: inspect.Type) -> str:
    """Describe the values that a type allows, for messages."""
    match kind:
        case inspect.BoolType():
            return "True or False"
        case inspect.LiteralType():
            return "one of " + ", ".join(map(str, kind.values))
        case inspect.IntType() | inspect.FloatType():
            limits = {">": kind.gt, ">=": kind.ge, "<": kind.lt, "<=": kind.le}
            bounds = " and ".join(f"{sign} {limit:g}" for sign, limit in limits.items() if limit is not None)
            return f"{'a whole number' if isinstance(kind, inspect.IntType) else 'a number'} {bounds}".strip()
        case inspect.VarTupleType():
            length = f" of {kind.min_length} to {kind.max_length}" if kind.max_length else ""
            return (
                f"a {'non-empty ' * bool(kind.min_length and not length)}list{length}, each {allowed(kind.item_type)}"
            )
        case inspect.TupleType(item_types=(only,)):
            return allowed(only)
        case inspect.TupleType():
            each = {allowed(item) for item in kind.item_types}
            return f"a list of {len(kind.item_types)}" + (f", each {each.pop()}" if len(each) == 1 else "")
    return "text"
