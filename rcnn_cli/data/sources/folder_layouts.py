"""Finding the training, validation and test annotation files in a data set's folder, in any common layout."""

import mmap
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rcnn_cli.data.file_names import SplitName, split_mentioned, split_named, words
from rcnn_cli.data.formats.yolo_description import find_description
from rcnn_cli.data.sources.label_folders import label_folder, starts_as
from rcnn_cli.data.sources.parts import PartName, parse_part, part_path
from rcnn_cli.data.sources.yolo_layout import LostPaths, YoloLayout
from rcnn_cli.messages import InputError, first_few

_LIKELY = {"annotations", "annotation", "instances", "labels", "coco", "result"}
_UNLIKELY = {"captions", "keypoints", "panoptic", "stuff", "info", "detections", "predictions", "metrics", "results"}
_WHAT_IS_READ = (
    "rcnn reads COCO json (train.json and val.json beside images/, COCO's own layout, Roboflow's, "
    "or one json with its images), and folders of YOLO, Pascal VOC or LabelMe labels."
)


class Source(NamedTuple):
    annotations: Path  # a COCO json, or a path as in parts.py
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
        raise InputError(f"{folder} has no test split, such as a test.json. Name the data to score with --data.")
    return _the_one(files, folder, "--data")


def split_files(folder: Path) -> dict[PartName, Path]:
    """Return the file of each split that there is, or as `all` the only one."""
    by_role, first = _by_role(folder), training_file(folder)
    others: tuple[PartName, ...] = ("val", "test")
    files = {role: _the_one(by_role[role], folder, "--data") for role in others if role in by_role}
    files = {role: file for role, file in files.items() if file != first}
    return {split_of(first) or ("train" if files else "all"): first, **files}


def folder_of(file: Path) -> Path:
    """The folder of the data set that an annotation file belongs to, or the YOLO description."""
    whole, part = parse_part(file)
    if part:
        return whole
    is_inside = file.parent.name.lower() == "annotations" or split_named(file.parent.name)
    return file.parent.parent if is_inside else file.parent


def split_of(file: Path) -> SplitName | None:
    """Return the split that a file's name, or else its folder's name, unambiguously stands for."""
    whole, part = parse_part(file)
    if part == "all":  # it may be one split's folder, such as `valid` or `valid/images`
        return split_named(whole.parent.name if whole.name in ("images", "labels") else whole.name)
    return part or split_named(file.stem) or split_named(file.absolute().parent.name)


def _by_role(folder: Path) -> dict[str | None, list[Path]]:
    """Return the candidates for each split. A COCO file comes before labels in any other format."""
    if not folder.is_dir():
        return _parts(folder)
    near = [*folder.glob("*.json"), *folder.glob("[Aa]nnotations/*.json")]
    splits = [each for each in subfolders(folder) if split_mentioned(each.name)]
    of_splits = [path for split in splits for path in islice(split.glob("*.json"), 50)]
    files = sorted(path for path in near + of_splits if not path.name.startswith(".") and path.is_file())
    by_size = sorted(files, key=lambda path: path.stat().st_size)
    is_coco = any(not starts_as("LabelMe", path) and _lists_images(path) for path in by_size)
    if not is_coco and (parts := _parts(folder)):
        return parts
    likely = [
        path
        for path in files
        if _LIKELY.intersection(words(path.stem)) or split_named(path.stem) or _lists_images(path)
    ]
    # If no file looks like annotations, any json is tried, so that the error can say what is wrong with it.
    if not (files := likely or files):
        deeper = [path.relative_to(folder) for path in islice(folder.glob("*/*.json"), 4)]
        hint = f", though there is json further down ({first_few(deeper, 3)})" if deeper else ""
        raise InputError(f"{folder} has no annotation file{hint}. {_WHAT_IS_READ}")
    by_role: dict[str | None, list[Path]] = {}
    for path in files:
        by_role.setdefault(split_mentioned(path.parent.name if path in of_splits else path.stem), []).append(path)
    return by_role


def _parts(whole: Path) -> dict[str | None, list[Path]]:
    """Return the splits of a YOLO, Pascal VOC or LabelMe data set, or nothing if `whole` is not one."""
    whole = Path(os.path.abspath(whole))  # noqa: PTH100 (it takes out `..`, and unlike `resolve` keeps links)
    try:
        if description := find_description(whole) if whole.is_dir() else whole:
            return _part_paths(description, YoloLayout(description).places)
        found = label_folder(whole)
    except InputError as error:  # the folder itself may show all that a faulty description should have
        found = label_folder(whole) if whole.is_dir() else None
        if not found or (found.format == "YOLO" and not isinstance(error, LostPaths)):
            raise
    return _part_paths(whole, found.labels if found else ())


def _part_paths(whole: Path, parts: Iterable[PartName]) -> dict[str | None, list[Path]]:
    return {None if part == "all" else part: [part_path(whole, part)] for part in parts}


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
        is_wide = b"\0" in content[:4]  # UTF-16
        return re.search(rb'"images"\s*:\s*\[', content[:].replace(b"\0", b"") if is_wide else content) is not None
    return False


def subfolders(folder: Path) -> list[Path]:
    """Return the sorted subfolders, including symbolic links to folders, or none if `folder` cannot be read."""
    with suppress(OSError), os.scandir(folder) as entries:
        return sorted(Path(entry.path) for entry in entries if entry.is_dir())
    return []
