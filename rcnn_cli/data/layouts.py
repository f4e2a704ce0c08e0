"""Finding the annotation files and the pictures in the folders that people have."""

import os
import re
import unicodedata
from collections.abc import Sequence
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


def _by_role(folder: Path) -> dict[str | None, list[Path]]:
    near = [*folder.glob("*.json"), *folder.glob("[Aa]nnotations/*.json")]
    of_splits = [path for child in folder.iterdir() if _role(child.name) for path in islice(child.glob("*.json"), 50)]
    files = sorted(path for path in near + of_splits if not path.name.startswith("."))
    if not files:
        raise InputError(f"{folder} {_foreign_format(folder)}. {_WHAT_IS_READ}")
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


def _foreign_format(folder: Path) -> str:
    paths = [path for pattern in ("*", "*/*", "*/*/*") for path in islice(folder.glob(pattern), 2000)]
    convert = "Export it again as COCO, or convert it"
    if any(path.suffix.lower() == ".xml" for path in paths):
        return f"looks like a Pascal VOC data set, with XML annotations. {convert}"
    texts = [path for path in paths if path.suffix.lower() == ".txt"]
    stems = {path.stem for path in paths if path.suffix.lower() != ".txt"}
    if any(path.stem in stems or "labels" in path.relative_to(folder).parts for path in texts):
        return f"looks like a YOLO data set, with a text file for each image. {convert}"
    deeper = [path.relative_to(folder) for path in paths if path.suffix == ".json"]
    return "has no annotation file" + (
        f", though there is json further down ({first_few(deeper, 3)})" if deeper else ""
    )


def find_pictures(source: Source, names: Sequence[str]) -> tuple[Path, list[str]]:
    """The image folder, and the path of each of `names`: there, else beside the json, else empty."""
    beside = source.annotations.absolute().parent
    split = re.sub("^(instances|person_keypoints|image_info)_", "", source.annotations.stem)
    if source.image_folder:
        folders = [source.image_folder.absolute(), source.image_folder.absolute() / split]
    else:
        inside = ("images", f"images/{split}", split, "data", "JPEGImages", ".")
        roots = [beside, beside.parent] if "annotations" in _words(beside.name) else [beside]
        folders = [root / child for root in roots for child in inside]
        folders = [folder for folder in folders if folder.is_dir()]
    sample = [source.prefix + name for name in names[:: len(names) // 50 + 1]]
    # Splits often number their pictures alike, so a folder named after the split wins a tie.
    folder = max(
        folders, key=lambda folder: (sum(bool(_under(str(folder), name)) for name in sample), folder.name == split)
    )
    first, second = str(folder), str(beside)
    return folder, [_under(first, source.prefix + name) or _under(second, name) for name in names]


def _under(folder: str, name: str) -> str:
    # A name may have been written on Windows, or on a Mac, which stores accents apart from their letters.
    spellings = [name.replace("\\", "/")]
    if not name.isascii():
        spellings += [unicodedata.normalize(form, spellings[0]) for form in ("NFC", "NFD")]
    for spelling in spellings:
        if os.path.isfile(path := os.path.join(folder, spelling)):  # noqa: PTH113, PTH118 (five times as fast)
            return path
    return ""
