"""File names as people and tools write them: their parts, their words, and the split that they stand for."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

SplitName = Literal["train", "val", "test"]

_SPLIT_WORDS: dict[SplitName, str] = {
    "train": "train|training|trainval",
    "val": "val|valid|validate|validation|minival|eval|evaluation|dev",
    "test": "test|testing|testdev",
}
_FILLER = (
    "coco|lvis|v|my|set|data|dataset|split|annotations?|anns?|instances|labels|gt|"
    "images?|imgs?|pictures|photos|frames|jpegimages"
)
_SPLITS = {split: re.compile(f"({_FILLER})?({some})({_FILLER})?") for split, some in _SPLIT_WORDS.items()}


def path_parts(name: str) -> tuple[str, ...]:
    """Split a Windows or POSIX path into its components."""
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", "."))


def without_local_folders(name: str) -> str:
    """Shorten an absolute path, a URL or a path with `..` to its file name, so a shared report reveals no folders."""
    is_local = re.match(r"[/\\~]|[A-Za-z][A-Za-z0-9+.-]*:", name) or ".." in path_parts(name)
    return "".join(path_parts(name)[-1:]) if is_local else name


def words(name: str) -> list[str]:
    """Split a name into lower-case words: `myValSet_2` gives my, val and set.

    `train_val` and `test-dev` count as one word each.
    """
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall("[a-z]+", re.sub(r"(?<=train)[\W_](?=val\b)|(?<=test)[\W_](?=dev)", "", spaced))


def split_mentioned(name: str) -> SplitName | None:
    """Return the split named by the last split word in `name`, if any: `val` for `train_tracks_val`."""
    for word in reversed(words(name)):
        for split, pattern in _SPLITS.items():
            if pattern.fullmatch(word):
                return split
    return None


def split_named(name: str) -> SplitName | None:
    """Return the split that `name` stands for, provided that it says nothing else.

    `valset` and `instances_val2017` give `val`, but `val_preview` and `test1` give None.
    """
    others = [word for word in words(name) if not re.fullmatch(_FILLER, word)]
    is_numbered = re.search(r"\d", re.sub(r"(19|20)\d\d|v\d+(\.\d+)?", "", name))
    return split_mentioned(name) if len(others) == 1 and not is_numbered else None


def match_names(wanted: Iterable[str], listed: Iterable[str]) -> dict[str, list[int]]:
    """Map each `wanted` path to the indices of the paths in `listed` that it may refer to.

    The best match is the longest listed path that it ends with. Failing that, the matches are the listed paths that
    share the longest ending with it, at least the file name. Files of the same name in the folders of two different
    splits do not match.
    """
    whole, endings, names = defaultdict(list), defaultdict(list), [path_parts(name) for name in listed]
    for place, name in enumerate(names):
        whole[name].append(place)
        for start in range(1, len(name)):
            endings[name[start:]].append(place)

    def places(path: tuple[str, ...]) -> list[int]:
        tails = [path[start:] for start in range(len(path))]
        if found := next((whole[tail] for tail in tails if tail in whole), None):
            return found
        found, split = next((endings[tail] for tail in tails if tail in endings), []), _split_of_folders(path[:-1])
        return [place for place in found if not split or _split_of_folders(names[place][:-1]) in (split, None)]

    return {path: places(path_parts(path)) for path in wanted}


@lru_cache
def _split_of_folders(folders: tuple[str, ...]) -> SplitName | None:
    return next(filter(None, map(split_named, reversed(folders))), None)
