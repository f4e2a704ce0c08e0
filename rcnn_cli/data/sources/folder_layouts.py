"""Finding the training, validation and test annotation files in a data set's folder, in any common layout."""

import mmap
import os
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rcnn_cli.data.file_names import SplitName, split_mentioned, split_named, words
from rcnn_cli.messages import InputError, first_few

_LIKELY = {"annotations", "annotation", "instances", "labels", "coco", "result"}
_UNLIKELY = {"captions", "keypoints", "panoptic", "stuff", "info", "detections", "predictions", "metrics", "results"}
_WHAT_IS_READ = (
    "rcnn reads COCO json: train.json and val.json beside images/, COCO's own layout, Roboflow's, "
    "or one json with its images."
)


class Source(NamedTuple):
    annotations: Path
    image_folder: Path | None = None  # where the user or the catalogue says the images are
    prefix: str = ""  # of every image's name


def training_file(folder: Path) -> Path:
    """Return the annotation file named for training, else one that names no split, else a validation or test file."""
    files = _by_role(folder)
    # A name such as `blood_test.json` only mentions "test", so treat it as naming no split.
    files.setdefault(None, [path for path in files.get("test", []) if not split_of(path)])
    return _the_one(next(files[role] for role in ("train", None, "val", "test") if files.get(role)), folder, "--data")


def validation_file(folder: Path) -> Path | None:
    files = _by_role(folder).get("val")
    return _the_one(files, folder, "--val") if files else None


def file_for_testing(folder: Path) -> Path:
    if split_named(folder.absolute().name) == "test" and "test" not in _by_role(folder):  # it is the split itself
        return training_file(folder)
    if not (files := _by_role(folder).get("test")):
        raise InputError(f"{folder} has no test split, such as a test.json. Name the json to score with --data.")
    return _the_one(files, folder, "--data")


def folder_of(file: Path) -> Path:
    """The folder of the data set that an annotation file belongs to."""
    is_inside = file.parent.name.lower() == "annotations" or split_named(file.parent.name)
    return file.parent.parent if is_inside else file.parent


def split_of(file: Path) -> SplitName | None:
    """Return the split that a file's name, or else its folder's name, unambiguously stands for."""
    return split_named(file.stem) or split_named(file.absolute().parent.name)


def _by_role(folder: Path) -> dict[str | None, list[Path]]:
    near = [*folder.glob("*.json"), *folder.glob("[Aa]nnotations/*.json")]
    splits = [each for each in subfolders(folder) if split_mentioned(each.name)]
    of_splits = [path for split in splits for path in islice(split.glob("*.json"), 50)]
    files = sorted(path for path in near + of_splits if not path.name.startswith(".") and path.is_file())
    likely = [
        path
        for path in files
        if _LIKELY.intersection(words(path.stem)) or split_named(path.stem) or _lists_images(path)
    ]
    # If no file looks like annotations, any json is tried, so that the error can say what is wrong with it.
    if not likely and (foreign := _foreign_format(folder)):
        raise InputError(f"{folder} looks like {foreign}. Export it again as COCO, or convert it. {_WHAT_IS_READ}")
    if not (files := likely or files):
        deeper = [path.relative_to(folder) for path in islice(folder.glob("*/*.json"), 4)]
        hint = f", though there is json further down ({first_few(deeper, 3)})" if deeper else ""
        raise InputError(f"{folder} has no annotation file{hint}. {_WHAT_IS_READ}")
    by_role: dict[str | None, list[Path]] = {}
    for path in files:
        by_role.setdefault(split_mentioned(path.parent.name if path in of_splits else path.stem), []).append(path)
    return by_role


def _the_one(files: list[Path], folder: Path, option: str) -> Path:
    def rank(path: Path) -> tuple[bool, ...]:
        said = set(words(path.stem))
        is_plain = path.stem.isalpha() and len(said) == 1 and split_named(path.stem) is not None
        return not said & _UNLIKELY, is_plain, split_of(path) is not None, bool(said & _LIKELY)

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


def subfolders(folder: Path) -> list[Path]:
    """Return the sorted subfolders, including symbolic links to folders, or none if `folder` cannot be read."""
    with suppress(OSError), os.scandir(folder) as entries:
        return sorted(Path(entry.path) for entry in entries if entry.is_dir())
    return []
