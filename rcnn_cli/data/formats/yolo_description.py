"""What describes a YOLO data set: Ultralytics' `data.yaml`, Darknet's `obj.data`, or just a file of class names."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from rcnn_cli.config.parse import MAX_YAML_BYTES, MAX_YAML_VALUES, parsed
from rcnn_cli.data.file_names import SplitName
from rcnn_cli.data.sources import file_tree as tree
from rcnn_cli.data.sources.parts import DESCRIPTION_SUFFIXES
from rcnn_cli.files.read import read_text
from rcnn_cli.messages import InputError, first_few

Count = Annotated[int, msgspec.Meta(ge=1, le=MAX_YAML_VALUES)]
_SPLIT_KEYS: dict[SplitName, tuple[str, ...]] = {
    "train": ("train",),
    "val": ("val", "valid", "validation"),
    "test": ("test",),
}
_NOTHING = ("", "~", "null", "Null", "NULL", "None")
_USUAL_NAMES = ("data.yaml", "dataset.yaml", "data.yml", "obj.data")


class Description(msgspec.Struct):
    """The keys that are read. `download`, which holds a script, is not among them."""

    path: str = ""
    splits: dict[SplitName, list[str]] = {}  # folders of images, or files that list images
    names: list[str] | dict[int, str] | str = []  # text is the path of a file of names
    nc: Count | None = None
    kpt_shape: tuple[Count, Annotated[int, msgspec.Meta(ge=2, le=3)]] | None = None
    kpt_names: dict[str, list[str]] = {}  # by class number or name
    flip_idx: list[int] | None = None


class _TextLoader(yaml.BaseLoader):
    """Reads every value as text, so that the classes `no` and `007` keep their names, and refuses a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        for key, value in node.value:
            if self.construct_object(value, deep=True) != mapping[key.value]:
                raise ValueError(f"line {key.start_mark.line + 1} sets `{key.value}`, which is set again later")
        return mapping


def read_description(path: Path) -> Description:
    text = read_text(path, MAX_YAML_BYTES)
    try:
        written = _darknet_keys(text) if path.suffix.lower() == ".data" else _yaml_keys(text)
        keys = {key.lower(): value for key, value in written.items() if value not in _NOTHING}
        entries = {split: next(filter(None, map(keys.get, names)), None) for split, names in _SPLIT_KEYS.items()}
        keys["splits"] = {split: [some] if isinstance(some, str) else some for split, some in entries.items() if some}
        return msgspec.convert(keys, Description, strict=False)
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to describe a YOLO data set.") from error
    except (yaml.YAMLError, ValueError) as error:
        reason = str(error).replace('"<unicode string>"', path.name)
        reason += "\nPut a Windows path in single quotes, or in none." * ("double-quoted" in reason)
        raise InputError(f"{path} does not describe a YOLO data set: {reason}") from error


def _yaml_keys(text: str) -> dict[str, Any]:
    loader = _TextLoader(text)
    if not isinstance(root := parsed(loader), yaml.MappingNode):
        raise ValueError("it has no `key: value` lines, such as `train:` and `names:`")
    return loader.construct_mapping(root, deep=True)


def _darknet_keys(text: str) -> dict[str, Any]:
    lines = [line.partition("=") for line in text.splitlines()]
    keys = {key.strip().lower(): value.partition(" #")[0].strip().strip("\"'") for key, _, value in lines}
    return keys | {"nc": keys.get("classes", "")}


def find_description(folder: Path) -> Path | None:
    """Return the description in `folder`, or else one or two folders down, as Darknet's `data/obj.data` is."""
    for depth in range(3):
        files = map(Path, tree.with_suffix(tree.files_under(folder, depth), *DESCRIPTION_SUFFIXES))
        found = [file for file in files if _has_keys(file, "train|val|valid|validation|test", "names|nc|classes")]
        usual = [file for file in found if file.name in _USUAL_NAMES]
        if len(usual) == 1 and len({file.parent for file in found}) == 1:
            return usual[0]
        if len(found) > 1:
            names = first_few([file.relative_to(folder) for file in found])
            raise InputError(f"{folder} has several files that could be meant ({names}). Name one with --data.")
        if found:
            return found[0]
    return None


def find_names(folder: Path, label_files: list[str]) -> list[Path]:
    """Return the nearest files that name the classes: in the folder, beside its labels, or in the two above it."""
    inside = sorted({Path(each) for each in map(tree.folder_part, label_files)})
    between = sorted({parent for each in inside for parent in each.parents if folder in parent.parents})
    for places in ([folder], between, inside, *([parent] for parent in folder.parents[:2])):
        with suppress(InputError):
            files = [file for place in places for file in tree.files_under(place, 0)]
            lists = tree.with_suffix(files, "classes.txt", ".names", ".labels", "labels.txt", "names.txt")
            described = [file for file in tree.with_suffix(files, ".yaml", ".yml") if _has_keys(Path(file), "names")]
            if found := described or [file for file in lists if tree.name_part(file) == "classes.txt"] or lists:
                return list(map(Path, found))
    return []


def _has_keys(path: Path, *patterns: str) -> bool:
    """This looks at the text alone, so that a description with a mistake in it is found, and the mistake named."""
    with suppress(InputError):
        text = read_text(path, MAX_YAML_BYTES, errors="replace")
        return all(re.search(rf"""(?i)(^|[\r\n{{,])[ \t]*["']?({keys})["']?[ \t]*[:=]""", text) for keys in patterns)
    return path.name in _USUAL_NAMES
