"""Reading files that users bring, with errors that name the file."""

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from rcnn_cli.messages import InputError

T = TypeVar("T")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def read_json(path: Path, schema: type[T], kind: str) -> T:
    """Decode `path` as `schema`. `kind` says what it should be, as in "a COCO annotation file"."""
    content = read_bytes(path)
    try:
        try:
            return msgspec.json.decode(content, type=schema, strict=False)
        except msgspec.DecodeError:
            # The standard parser is ten times slower, but takes byte order marks, UTF-16 and the bare NaN that it
            # writes itself, and gives a line and column for what it cannot take.
            return msgspec.convert(json.loads(content), schema, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not {kind}: {error}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
