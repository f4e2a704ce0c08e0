"""Files that are written whole or not at all."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from rcnn_cli.messages import InputError, first_few


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It takes the place of `path` only if the block ends without error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno:  # a failed write does not say of what
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with whole(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, content: object) -> None:
    write_bytes(path, json.dumps(content, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")


def cache_folder() -> Path:
    """Where downloads and remembered checks live. Everything in it can be made again."""
    return Path(os.environ.get("RCNN_CACHE") or user_cache_path("rcnn"))


@contextmanager
def claimed(folder: Path, names: Sequence[str]) -> Iterator[None]:
    """Refuse unless the files of these `names` (or patterns) are absent or an earlier command's; then note them."""
    ledger = folder / ".rcnn-files"
    ours = set(ledger.read_text("utf-8").splitlines()) if ledger.exists() else set()
    if others := [path.name for name in names for path in folder.glob(name) if path.name not in ours]:
        raise InputError(f"Writing into {folder} would overwrite its {first_few(others)}. Give another folder with -o.")
    try:
        yield
    finally:
        with suppress(OSError):
            if written := {path.name for name in names for path in folder.glob(name)}:
                write_bytes(ledger, "\n".join(sorted(ours | written)).encode())
