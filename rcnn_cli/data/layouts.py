"""Finding the annotation files and the pictures in the folders that people have."""

import mmap
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rcnn_cli.messages import InputError, first_few

_ROLES = {
    "train": {"train", "training", "trainval"},
    "val": {"val", "valid", "validation", "minival", "eval", "dev"},
    "test": {"test", "testing"},
}
_LIKELY = {"annotations", "annotation", "instances", "labels", "coco", "result"}
_UNLIKELY = {"captions", "keypoints", "panoptic", "stuff", "info", "detections", "predictions", "metrics", "results"}
_WHAT_IS_READ = (
    "rcnn reads COCO json: train.json and val.json beside images/, COCO's own layout, Roboflow's, "
    "or one json with its images."
)


class Source(NamedTuple):
    annotations: Path
    image_folder: Path | None = None  # where the user or the catalogue says the pictures are
    prefix: str = ""  # of every picture's name


def training_file(folder: Path) -> Path:
    """The one named so, else one with no stated role, else whatever the folder has."""
    files = _by_role(folder)
    return _the_one(next(files[role] for role in ("train", None, "val", "test") if role in files), folder, "--data")


def validation_file(folder: Path) -> Path | None:
    files = _by_role(folder).get("val")
    return _the_one(files, folder, "--val") if files else None


def is_for_scoring(file: Path) -> bool:
    """Whether its name, or else its folder's, says that it is validation or test data."""
    return (_role(file.stem) or (len(_words(file.parent.name)) == 1 and _role(file.parent.name))) in ("val", "test")


def _by_role(folder: Path) -> dict[str | None, list[Path]]:
    near = [*folder.glob("*.json"), *folder.glob("[Aa]nnotations/*.json")]
    splits = _subfolders(folder, lambda name: _role(name) is not None)
    of_splits = [path for split in splits for path in islice(split.glob("*.json"), 50)]
    files = sorted(path for path in near + of_splits if not path.name.startswith(".") and path.is_file())
    likely = [
        path
        for path in files
        if _words(path.stem) & _LIKELY or (_role(path.stem) and len(_words(path.stem)) == 1) or _lists_images(path)
    ]
    # With nothing better, a lone file is read so as to say what is wrong with it.
    if not likely and (foreign := _foreign_format(folder)):
        raise InputError(f"{folder} looks like {foreign}. Export it again as COCO, or convert it. {_WHAT_IS_READ}")
    if not (files := likely or files):
        deeper = [path.relative_to(folder) for path in islice(folder.glob("*/*.json"), 4)]
        hint = f", though there is json further down ({first_few(deeper, 3)})" if deeper else ""
        raise InputError(f"{folder} has no annotation file{hint}. {_WHAT_IS_READ}")
    by_role: dict[str | None, list[Path]] = {}
    for path in files:
        by_role.setdefault(_role(path.parent.name) if path in of_splits else _role(path.stem), []).append(path)
    return by_role


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def _role(name: str) -> str | None:
    return next((role for role, words in _ROLES.items() if words & _words(name)), None)


def _the_one(files: list[Path], folder: Path, option: str) -> Path:
    def rank(path: Path) -> tuple[bool, bool, bool]:
        words = _words(path.stem)
        return not words & _UNLIKELY, path.stem.lower() in _ROLES["train"] | _ROLES["val"], bool(words & _LIKELY)

    top = max(map(rank, files))
    best = [path for path in files if rank(path) == top]
    if len(best) > 1:
        names = first_few([path.relative_to(folder) for path in best])
        raise InputError(
            f"{folder} has several files that could be meant ({names}). Name one with {option}. {_WHAT_IS_READ}"
        )
    return best[0]


def _lists_images(path: Path) -> bool:
    with (
        suppress(OSError, ValueError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return re.search(rb'"images"\s*:\s*\[', content) is not None
    return False


def _foreign_format(folder: Path) -> str | None:
    paths = [path for pattern in ("*", "*/*", "*/*/*") for path in islice(folder.glob(pattern), 2000)]
    if any(path.suffix.lower() == ".xml" for path in paths):
        return "a Pascal VOC data set, with XML annotations"
    texts = [path for path in paths if path.suffix.lower() == ".txt"]
    stems = {path.stem for path in paths if path.suffix.lower() != ".txt"}
    if any(path.stem in stems or "labels" in path.relative_to(folder).parts for path in texts):
        return "a YOLO data set, with a text file for each image"
    return None


def find_pictures(source: Source, names: Sequence[str]) -> tuple[Path, list[bytes]]:
    """The image folder, and the path of each of `names`: there, else beside the json, else empty."""
    beside = source.annotations.absolute().parent
    if source.image_folder:
        roots = [source.image_folder.absolute()]
    else:
        roots = [beside, beside.parent] if "annotations" in _words(beside.name) else [beside]
    # Splits often number their pictures alike, so a folder named after this one comes first, and wins a tie.
    general = [folder for root in roots for folder in (*_subfolders(root, _is_for_pictures), root)]
    general = roots + general if source.image_folder else general
    role = _role(source.annotations.stem)
    own = [
        folder
        for parent in general
        for folder in _subfolders(parent, lambda name: role is not None and _role(name) == role)
    ]
    own.sort(key=lambda folder: not source.annotations.stem.endswith(folder.name))
    folders = [each for folder in own for each in (*_subfolders(folder, _is_for_pictures), folder)] + general
    sample = [source.prefix + name for name in names[:: len(names) // 50 + 1]]
    folder = max(folders, key=lambda folder: sum(bool(_under(bytes(folder), name)) for name in sample))
    first, second = bytes(folder), bytes(beside)
    return folder, [_under(first, source.prefix + name) or _under(second, name) for name in names]


def _is_for_pictures(name: str) -> bool:
    return name.lower() in ("images", "image", "imgs", "img", "data", "jpegimages")


def _subfolders(folder: Path, is_wanted: Callable[[str], bool]) -> list[Path]:
    with suppress(OSError), os.scandir(folder) as entries:
        return sorted(Path(entry.path) for entry in entries if entry.is_dir() and is_wanted(entry.name))
    return []


def _under(folder: bytes, name: str) -> bytes:
    # A name may have been written on Windows, or on a Mac, which stores accents apart from their letters.
    spellings = [name.replace("\\", "/")]
    if not name.isascii():
        spellings += [unicodedata.normalize(form, spellings[0]) for form in ("NFC", "NFD")]
    for spelling in spellings:
        if os.path.isfile(path := os.path.join(folder, spelling.encode())):  # noqa: PTH113, PTH118 (five times as fast)
            return path
    return b""
