"""The folder that a command writes its results into, and the guard against overwriting someone's own files there."""

import hashlib
import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from rcnn_cli.files.atomic import write_json
from rcnn_cli.files.paths import expand_home
from rcnn_cli.messages import InputError, first_few


@contextmanager
def results_folder(given: Path | None, output_dir: str, command: str, names: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a writable output folder, in which `guard_outputs` protects the files that match `names`.

    A folder that this call created is removed again if nothing was written to it.
    """
    name = f"{command}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder = expand_home(given) if given else _unused(expand_home(output_dir), name)
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error.strerror}. Give another with -o.") from error
    try:
        with guard_outputs(folder, names):
            yield folder
    finally:
        with suppress(OSError):
            if made and [path.name for path in folder.iterdir()] == [".lock"]:
                (folder / ".lock").unlink()
            for path in made:
                path.rmdir()


def _unused(parent: Path, name: str) -> Path:
    return next(
        path for number in count(1) if not (path := parent / (name if number == 1 else f"{name}-{number}")).exists()
    )


LEDGER = ".rcnn-files"


@contextmanager
def guard_outputs(folder: Path, names: Sequence[str]) -> Iterator[None]:
    """Raise `InputError` if a file matching the glob patterns `names` was not written by rcnn, or has changed since.

    On exit, record the checksums of those files in the folder's ledger, `.rcnn-files`.
    """

    def checksums() -> dict[str, str]:
        paths = files_matching(folder, names)
        return {path.relative_to(folder).as_posix(): _checksum(path) for path in paths}

    ours = read_ledger(folder)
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
                write_json(folder / LEDGER, read_ledger(folder) | written)


def files_matching(folder: Path, names: Sequence[str]) -> list[Path]:
    """Return what matches the glob patterns `names`, but for the folders that a `**` goes through."""
    found = [(path, "**" in name) for name in names for path in folder.glob(name)]
    return [path for path, is_deep in found if not (is_deep and path.is_dir() and not path.is_symlink())]


def _checksum(path: Path) -> str:
    """Return the file's SHA-256, or an empty string if `path` is not a readable file."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def read_ledger(folder: Path) -> dict[str, str]:
    """The checksum of each file that commands wrote here, by its path within the folder."""
    ledger = folder / LEDGER
    try:
        text = ledger.read_text("utf-8")
        return dict(json.loads(text)) if text.startswith("{") else _migrated(folder, text.splitlines())
    except (OSError, ValueError):
        return {}


def _migrated(folder: Path, names: list[str]) -> dict[str, str]:
    """Convert a ledger of the old format, which lists names without checksums and omits `predict`'s images.

    A file newer than the ledger has been changed by someone else, and is left out.
    """
    written_at = (folder / LEDGER).stat().st_mtime_ns
    paths = [*(folder / name for name in names), *folder.glob("pictures/*.jpg")]
    unchanged = [path for path in paths if path.is_file() and path.stat().st_mtime_ns <= written_at]
    return {path.relative_to(folder).as_posix(): _checksum(path) for path in unchanged}
