"""Reading files that users bring, with errors that name the file."""

import json
import os
import stat
from pathlib import Path
from xml.etree import ElementTree

import msgspec

from rcnn_cli.messages import InputError

MAX_JSON_BYTES = 8 << 30
MAX_LABEL_BYTES = 16 << 20  # of one image's XML or text
MAX_LIST_BYTES = 1 << 30
MAX_XML_DEPTH = 100


def read_bytes(path: Path | str, limit: int) -> bytes:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of 100,000 files costs more than the call)
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"Cannot read {path}: it is not a file.")
        if status.st_size > limit:
            raise InputError(f"{path} is too large: the limit for a file of its kind is {limit:,} bytes.")
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.readall()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: Path | str, limit: int = MAX_LABEL_BYTES, errors: str = "strict") -> str:
    content = read_bytes(path, limit)
    try:
        return content.decode(json.detect_encoding(content), errors)  # UTF-8 or UTF-16, with or without a mark
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (at byte {error.start:,}). Save it as UTF-8.") from error


def read_lines(path: Path) -> list[str]:
    """Return the lines of a list, without blank ones and comments."""
    lines = map(str.strip, read_text(path, MAX_LIST_BYTES).splitlines())
    return [line for line in lines if line and not line.startswith("# ")]


def read_xml(path: Path) -> ElementTree.Element:
    content = read_bytes(path, MAX_LABEL_BYTES)
    # A few entities can stand for gigabytes, or for another file. The zeros are those of UTF-16.
    if b"<!ENTITY" in content.replace(b"\0", b""):
        raise InputError(f"{path} declares XML entities, which are not read. Write their text out.")
    try:
        level = [root := ElementTree.fromstring(content.lstrip())]
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} is not valid XML in UTF-8: {error}.") from error
    for _ in range(MAX_XML_DEPTH):
        if not (level := [child for element in level for child in element]):
            return root
    raise InputError(f"{path} is nested too deeply: the limit for XML is {MAX_XML_DEPTH} levels.")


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


def require_known_version(path: Path, found: int, newest: int) -> None:
    """Refuse a file of ours whose format version is later than the `newest` that this release reads."""
    if found > newest:
        raise InputError(f"{path} was written by a later version of rcnn. Upgrade to read it.")
