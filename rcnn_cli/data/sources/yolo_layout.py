"""Following a YOLO description to its images, labels and class names, though its paths are another machine's."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.file_names import path_parts, split_mentioned, split_named
from rcnn_cli.data.formats.yolo_description import Description, read_description
from rcnn_cli.data.sources import file_tree as tree
from rcnn_cli.data.sources.label_folders import starts_as
from rcnn_cli.data.sources.parts import PartName
from rcnn_cli.files.read import read_lines, read_text
from rcnn_cli.messages import InputError, first_few


class LostPaths(InputError):
    """A description names images that are not here."""


class YoloLayout:
    """The splits of the description in `file`. Each is made of images, folders of them, and files that list them."""

    def __init__(self, file: Path) -> None:
        self.file, self.description = file, read_description(file)
        self.places: dict[PartName, list[Path]] = {}
        self.remarks: list[str] = []
        for split, entries in self.description.splits.items():
            places = [_locate(entry, file.parent, self.description.path) for entry in entries]
            found = [place for place in places if place]
            lost = first_few([entry for entry, place in zip(entries, places) if not place])
            if lost and (found or split == "train"):
                raise LostPaths(f"{file}: its `{split}` names {lost}, which is not here. Give the path from this file.")
            if lost:
                self.remarks.append(f"its `{split}` names {lost}, which is not here, so there is no such split.")
            elif found == self.places.get("train"):
                self.remarks.append(f"its `{split}` names the training images, so it is not a split of its own.")
            else:
                self.places[split] = found
        if not self.places:
            raise LostPaths(f"{file} names no images that are here. It needs `train`: a folder, or a list of images.")
        self._add_unmentioned_test()
        if self.places == {"train": [file.parent / "images" / "all"]}:  # as `rcnn convert` writes data with no splits
            self.places, self.remarks = {"all": self.places["train"]}, []

    def _add_unmentioned_test(self) -> None:
        used = [place for some in self.places.values() for place in some]
        for folder in (self.file.parent / "test" / "images", self.file.parent / "images" / "test"):
            if folder.is_dir() and all(place.is_dir() and not folder.is_relative_to(place) for place in used):
                self.places.setdefault("test", [folder])

    def pictures(self, part: PartName, image_folder: Path | None) -> list[str]:
        """Return the paths of a split's images. One that is listed and missing keeps the path that was written."""
        found: list[str] = []
        for place in self.places[part]:
            if place.is_dir():
                found += tree.pictures_among(tree.files_under(place))
            elif picture := tree.pictures_among([str(place)]):
                found += picture
            else:
                found += _listed(read_lines(place), [place.parent, self.file.parent], image_folder)
        return sorted(set(found))


def _locate(entry: str, folder: Path, root: str = "") -> Path | None:
    """Find what a description in `folder` means by `entry`, which is under its `path`, `root`."""
    entry, root = entry.replace("\\", "/"), root.replace("\\", "/")
    # Roboflow writes ../train/images for a folder that is beside the file.
    inside = [] if root or not entry.startswith("../") else [folder / entry[3:]]
    candidates = [*inside, folder / os.path.expanduser(root) / os.path.expanduser(entry)]  # noqa: PTH111 (never raises)
    if inside and all(map(os.path.exists, candidates)) and not inside[0].samefile(candidates[1]):
        either = " or ".join(map(os.path.normpath, candidates))
        raise InputError(f"The description in {folder} names {entry}, which could be {either}. Give the full path.")
    for tail in _tails(f"{root}/{entry}"):
        # Darknet's paths start one folder up. A short one found there could be another data set's.
        is_distinct = len(tail) > 2 or tail == path_parts(entry) or "." in tail[-1]
        candidates += [folder.joinpath(*tail), *[folder.parent.joinpath(*tail)] * is_distinct]
    found = next((path for path in candidates if os.path.exists(path)), None)  # noqa: PTH110 (never raises)
    return found and Path(os.path.normpath(found))


def _tails(written: str) -> Iterator[tuple[str, ...]]:
    """Yield ever shorter ends of a path, but never `images` for `valid/images`, which would be another split's."""
    parts = tuple(part for part in path_parts(written) if part != "..")
    needs_split = len(parts) > 1 and split_named(parts[-2]) and not split_mentioned(parts[-1])
    is_file = bool(parts) and "." in parts[-1]
    return (parts[start:] for start in range(len(parts) - bool(needs_split and not is_file)))


def _listed(lines: list[str], bases: list[Path], image_folder: Path | None) -> list[str]:
    """Find the images of a list. Those that were in one folder are looked for in one: the first that has most."""
    names = defaultdict(list)
    for line in lines:
        folder, _, name = line.strip('"').replace("\\", "/").rpartition("/")
        names[folder].append(name)
    roots = [image_folder] if image_folder else [*bases, bases[-1].parent]
    elsewhere = cache(lambda: sorted({tree.folder_part(file) for file in tree.files_under(image_folder or bases[-1])}))
    found = []
    for written, some in names.items():
        tails = [tail[:-1] for tail in _tails(f"{written}/.name")]
        places = [*(root / written for root in roots[:1]), *(root.joinpath(*tail) for tail in tails for root in roots)]
        holders = _holding(some, list(map(os.path.normpath, places)))[:1]
        if not holders:  # the folder was renamed
            split = split_named(written.rpartition("/")[2])
            holders = _holding(some, [each for each in elsewhere() if _may_be_of(split, bases[-1], each)])
        found += [f"{holders[0] if len(holders) == 1 else places[0]}{os.sep}{name}" for name in some]
    return found


def _may_be_of(split: str | None, root: Path, folder: str) -> bool:
    return split is None or tree.split_of_folder(str(root), folder) in (split, None)


def _holding(names: Sequence[str], folders: list[str]) -> list[str]:
    sample = names[:: len(names) // 20 + 1]
    counts = [sum(os.path.isfile(f"{folder}{os.sep}{name}") for name in sample) for folder in folders]  # noqa: PTH113
    return [folder for folder, count in zip(folders, counts) if count == max(counts) > 0]


def label_files(pictures: Sequence[str], root: Path, source: str, findings: Findings) -> tuple[list[str], list[str]]:
    """Return each picture's label file, or empty text; and the other text files in the folders of those.

    Ultralytics puts `labels` for the last `images` of the path, and Darknet for `JPEGImages`. Both also look beside.
    """

    @cache
    def texts_for(folder: str) -> dict[str, list[str]]:
        parts = Path(folder).parts
        turns = [place for place, name in enumerate(parts) if name in tree.IMAGE_FOLDERS]
        twins = [Path(*parts[:place], name, *parts[place + 1 :]) for place in turns for name in ("Labels", "labels")]
        files = [file for place in (Path(folder), *twins) if place.is_dir() for file in tree.files_under(place, 0)]
        return tree.by_stem(tree.with_suffix(files, ".txt"))

    found = [texts_for(tree.folder_part(picture)).get(tree.stem_part(picture), [""]) for picture in pictures]
    rivals = [
        tree.name_under(str(root), other) for *rest, label in found for other in rest if _contradicts(other, label)
    ]
    what = "at odds with another for the same picture"
    fix = "Left out, and that in `labels` is used. Tools differ in which they read, so remove the wrong one."
    findings.group("warning", source, rivals, "label file", what, fix)
    labels = [some[-1] for some in found]
    texts = {some[-1] for folder in set(map(tree.folder_part, pictures)) for some in texts_for(folder).values()}
    return labels, sorted(texts.difference(labels))


def _contradicts(other: str, label: str) -> bool:
    with suppress(OSError):  # reading the label file will report it
        return starts_as("YOLO", other) and not filecmp.cmp(other, label, shallow=False)
    return False


def class_names(file: Path, description: Description) -> dict[int, str]:
    """Return the names by class number, from the description in `file` or the file of names that it points to."""
    names = description.names
    if isinstance(names, str):
        if not (place := _locate(names, file.parent)):
            raise InputError(f"{file}: its `names` is neither a list of classes nor a file that is here: {names}")
        names = [line.strip() for line in read_text(place).rstrip().splitlines()]
    by_number = names if isinstance(names, dict) else dict(enumerate(names))
    if by_number and description.nc not in (None, len(by_number)):
        raise InputError(f"{file} says that it has {description.nc} classes, and names {len(by_number)}. Correct one.")
    return by_number
