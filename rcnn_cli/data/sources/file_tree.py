"""The files under a data set's folder. Paths are text here, since a `Path` for each of 100,000 files takes seconds."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from rcnn_cli.data.file_names import SplitName, split_mentioned, split_named
from rcnn_cli.data.images.decode import SUFFIXES
from rcnn_cli.files.outputs import LEDGER, read_ledger
from rcnn_cli.messages import InputError

MAX_DEPTH = 8
IMAGE_FOLDERS = ("images", "JPEGImages", "Images", "image", "imgs", "img")
# Pictures that cannot be decoded are listed too, so that the checks name them.
_PICTURES = {*SUFFIXES, ".heic", ".heif", ".dng", ".mpo", ".pfm"}


def files_under(root: Path, depth: int = MAX_DEPTH) -> list[str]:
    """List the files down to `depth` folders below `root`, but for hidden ones and our own results in subfolders."""
    files, ours = list[str](), set[str]()
    waiting: list[tuple[str, tuple[str, ...]]] = [(str(root), ())]
    for folder, above in waiting:
        if (real := os.path.realpath(folder)) in above:  # a link back up
            continue
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name == LEDGER and above:
                        ours.update(str(Path(folder, name)) for name in read_ledger(Path(folder)))
                    elif entry.name.startswith(".") or entry.name in ("__MACOSX", "lost+found"):
                        continue
                    elif not entry.is_dir():
                        files.append(entry.path)
                    elif len(above) < depth:
                        waiting.append((entry.path, (*above, real)))
        except OSError as error:
            raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    return sorted(file for file in files if file not in ours)


def folder_part(path: str) -> str:
    return path.rpartition(os.sep)[0]


def name_part(path: str) -> str:
    return path.rpartition(os.sep)[2]


def stem_part(path: str) -> str:
    return (name := name_part(path)).rpartition(".")[0] or name


def with_suffix(paths: Iterable[str], *suffixes: str) -> list[str]:
    return [path for path in paths if path.lower().endswith(suffixes)]


def pictures_among(paths: Iterable[str]) -> list[str]:
    return with_suffix(paths, *_PICTURES)


def by_stem(paths: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for path in paths:
        found[stem_part(path)].append(path)
    return dict(found)


def name_under(root: str, path: str) -> str:
    """Return `path` as an image's name: from `root` down or, if it lies elsewhere, from where the two part ways."""
    while root and not path.startswith(root + os.sep):
        root = folder_part(root)
    # A name that is not valid Unicode could not be stored or shown.
    return path[len(root) :].lstrip(os.sep).replace(os.sep, "/").encode(errors="replace").decode()


def split_of_folder(root: str, folder: str) -> SplitName | None:
    """Return the split that the folders between `root` and `folder` stand for, or else mention."""
    inner_first = name_under(root, folder + os.sep).split("/")[::-1]
    return next(filter(None, [*map(split_named, inner_first), *map(split_mentioned, inner_first)]), None)
