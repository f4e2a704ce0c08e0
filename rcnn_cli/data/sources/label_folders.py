"""A folder with a label file for each image and no description: which format it is in, and how it is split."""

import re
from collections import defaultdict
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

from rcnn_cli.data.file_names import path_parts, split_named, words
from rcnn_cli.data.sources import file_tree as tree
from rcnn_cli.data.sources.parts import PartName
from rcnn_cli.files.read import read_lines

Format = Literal["Pascal VOC", "LabelMe", "YOLO"]
_MARKS: dict[Format, tuple[str, re.Pattern[bytes]]] = {
    "Pascal VOC": (".xml", re.compile(rb"<annotation[\s>]")),
    "LabelMe": (".json", re.compile(rb'(?s)\A(?!.*"images"\s*:\s*\[).*"(shapes|imagePath|imageData)"\s*:')),
    "YOLO": (".txt", re.compile(rb"(?m)^\W*\d[\d.]*([ \t,;]+-?[\d.]+(e[-+]?\d+)?){4}")),
}
_LABEL_FOLDERS = ("labels", "Annotations", "annotations")
_SAMPLE = 200


class LabelFolder(NamedTuple):
    root: Path
    format: Format
    labels: dict[PartName, list[str]]  # the label files of each split
    pictures: list[str]
    listed: dict[PartName, list[str]]  # the pictures that a split's list names, which have no label file
    unknown: dict[PartName, list[str]]  # the lines of a split's list that name no file at all
    unsplit: list[str]  # label files that are in no split
    others: list[str]  # label files in the other formats


def starts_as(format: Format, path: str | Path) -> bool:
    with suppress(OSError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return bool(_MARKS[format][1].search(file.read(4096).replace(b"\0", b"")))  # UTF-16 has zeros
    return False


def label_folder(root: Path, image_folder: Path | None = None) -> LabelFolder | None:
    """Survey `root`, or return None if it has no label files. Of several formats, that with the most files is taken."""
    files = tree.files_under(root)
    pictures = tree.pictures_among(tree.files_under(image_folder) if image_folder else files)
    pictures = pictures or tree.pictures_among(_beside(root, _LABEL_FOLDERS, tree.IMAGE_FOLDERS))
    stems = tree.by_stem(pictures)
    found = {format: _label_files(format, files, stems) for format in _MARKS}
    if not any(found.values()):
        beside = _beside(root, tree.IMAGE_FOLDERS, _LABEL_FOLDERS)
        found = {format: _label_files(format, beside, stems) for format in _MARKS}
    format = max(found, key=lambda format: len(found[format]))
    if not (labels := found.pop(format)):
        return None
    folder = LabelFolder(root, format, {}, pictures, {}, {}, [], [file for some in found.values() for file in some])
    return _divided(folder, labels, _lists(root, files, set(labels)))


def _beside(root: Path, these: tuple[str, ...], those: tuple[str, ...]) -> list[str]:
    """List the other half of a data set, as `labels/val` is to `images/val`, or `JPEGImages` to `Annotations`."""
    halves = [root.parent / name for name in those if root.name in these]
    halves += [root.parent.parent / name / root.name for name in those if root.parent.name in these]
    return next((tree.files_under(half) for half in halves if half.is_dir()), [])


def _label_files(format: Format, files: list[str], pictures: dict[str, list[str]]) -> list[str]:
    """A file that is named after a picture counts even if it is empty or broken, so long as some are in `format`."""
    named = tree.with_suffix(files, _MARKS[format][0])
    labels = [file for file in named if tree.stem_part(file) in pictures or starts_as(format, file)]
    sample = labels[:: len(labels) // _SAMPLE + 1]
    return labels if any(starts_as(format, file) for file in (*sample, *labels)) else []


def _lists(root: Path, files: list[str], labels: set[str]) -> dict[Path, dict[PartName, list[str]]]:
    """Return the lines of each split's list of images, by the folder that the lists are for."""
    found = defaultdict[Path, dict[PartName, list[str]]](dict)
    paths = [Path(file) for file in tree.with_suffix(files, ".txt") if file not in labels]
    for path in sorted(paths, key=lambda path: ("trainval" in words(path.stem), len(path.stem))):
        folders = [name.lower() for name in path.parent.relative_to(root).parts]
        if folders[-2:] == ["imagesets", "main"]:
            scope = path.parents[2]
        elif folders[-1:] == ["imagesets"]:
            scope = path.parents[1]
        elif not folders:
            scope = root
        else:
            continue
        if (split := split_named(path.stem)) and split not in found[scope] and (lines := read_lines(path)):
            is_both = "trainval" in words(path.stem)
            taken = set(found[scope].get("val", ())) if is_both else set()
            found[scope][split] = [line for line in lines if line not in taken]
    return {scope: lists for scope, lists in found.items() if lists}


def _divided(folder: LabelFolder, labels: list[str], lists: dict[Path, dict[PartName, list[str]]]) -> LabelFolder:
    """Give each label file its split: by the lists where there are some, and otherwise by its folder's name."""
    parts = defaultdict[PartName, list[str]](list)
    rest = dict.fromkeys(labels)
    for scope, of_scope in sorted(lists.items(), reverse=True):  # the inner ones first
        inside = [file for file in rest if scope == folder.root or Path(file).is_relative_to(scope)]
        named, pictures = tree.by_stem(inside), tree.by_stem(folder.pictures)
        for split, lines in of_scope.items():
            for line in dict.fromkeys(lines):
                if files := _named_by(line, named):
                    parts[split] += files
                elif files := _named_by(line, pictures):
                    folder.listed.setdefault(split, []).append(files[0])
                else:
                    folder.unknown.setdefault(split, []).append(line)
        taken = {file for some in parts.values() for file in some}
        if "train" in of_scope:
            folder.unsplit.extend(file for file in inside if file not in taken)
            taken.update(inside)
        rest = {file: None for file in rest if file not in taken}
    split_of = cache(partial(tree.split_of_folder, str(folder.root)))
    for file in rest:
        parts[split_of(tree.folder_part(file)) or "all"].append(file)
    if "all" in parts and "train" in parts:
        folder.unsplit.extend(parts.pop("all"))
    elif "all" in parts and len(parts) > 1:
        parts["train"] = parts.pop("all")
    for split in (*folder.listed, *folder.unknown):
        parts.setdefault(split, [])
    return folder._replace(labels={split: sorted(set(files)) for split, files in parts.items()})


def _named_by(line: str, files: dict[str, list[str]]) -> list[str]:
    """Return the files that a list's line names: by stem, file name or path, perhaps with more columns after it."""
    for written in (line, line.split()[0]):
        *folders, name = path_parts(written) or ("",)
        if found := files.get(name) or files.get(tree.stem_part(name)):
            shared = [len(set(folders) & set(path_parts(file))) for file in found] if len(found) > 1 else [0]
            return [file for file, count in zip(found, shared) if count == max(shared)]
    return []
