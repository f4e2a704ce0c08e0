"""Files that are written whole or not at all, and never over someone's own."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from rcnn_cli.messages import InputError, first_few

_LEDGER = ".rcnn-files"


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
    """Refuse to write the files of these `names` (or patterns) unless each is absent, or as a command left it.

    Afterwards, note their checksums in the folder's ledger.
    """

    def checksums() -> dict[str, str]:
        paths = (path for name in names for path in folder.glob(name))
        return {path.relative_to(folder).as_posix(): _checksum(path) for path in paths}

    ours = _read_ledger(folder)
    if others := [name for name, checksum in checksums().items() if not checksum or ours.get(name) != checksum]:
        raise InputError(
            f"Writing into {folder} would overwrite its {first_few(others)}, which rcnn did not write, or which "
            "changed since. Give another place with -o, or delete what is in the way."
        )
    try:
        yield
    finally:
        with suppress(OSError):
            if written := checksums():
                write_json(folder / _LEDGER, _read_ledger(folder) | written)


def _checksum(path: Path) -> str:
    """Empty for what is not a readable file."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def _read_ledger(folder: Path) -> dict[str, str]:
    """The checksum of each file that commands wrote here, by its path within the folder."""
    ledger = folder / _LEDGER
    try:
        text = ledger.read_text("utf-8")
        return dict(json.loads(text)) if text.startswith("{") else _migrated(folder, text.splitlines())
    except (OSError, ValueError):
        return {}


def _migrated(folder: Path, names: list[str]) -> dict[str, str]:
    """The first ledgers list only names, and not `predict`'s pictures. A file newer than its ledger was changed."""
    written_at = (folder / _LEDGER).stat().st_mtime_ns
    paths = [*(folder / name for name in names), *folder.glob("pictures/*.jpg")]
    unchanged = [path for path in paths if path.is_file() and path.stat().st_mtime_ns <= written_at]
    return {path.relative_to(folder).as_posix(): _checksum(path) for path in unchanged}
