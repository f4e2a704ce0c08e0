"""Reading files that users bring, with errors that name the file."""

import json
from pathlib import Path

import msgspec

from rcnn_cli.messages import InputError

MAX_JSON_BYTES = 8 << 30


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot read {path}: it is not a file.")
        if path.stat().st_size > limit:
            raise InputError(f"{path} is too large: the limit for a file of its kind is {limit:,} bytes.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def read_json[T](path: Path, schema: type[T], kind: str) -> T:
    """Decode `path` as `schema`. `kind` says what it should be, as in "a COCO annotation file"."""
    content = read_bytes(path, MAX_JSON_BYTES)
    if not content:
        raise InputError(f"{path} is empty, and so not valid JSON.")
    try:
        try:
            return msgspec.json.decode(content, type=schema, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # The standard parser is ten times slower, but takes byte order marks, UTF-16 and the bare NaN that it
            # writes itself, and gives a line and column for what it cannot take.
            tidied = json.dumps(json.loads(content, parse_constant=str))
            return msgspec.json.decode(tidied, type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not {kind}: {error}.") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to be {kind}.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
