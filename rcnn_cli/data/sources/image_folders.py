"""Finding the images that an annotation file names."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rcnn_cli.data.file_names import path_parts, split_mentioned, split_named, words
from rcnn_cli.data.sources.folder_layouts import Source, subfolders
from rcnn_cli.messages import InputError, first_few

_ONLY_FOR_IMAGES = ("images", "image", "imgs", "img", "jpegimages")
_FOR_IMAGES = (*_ONLY_FOR_IMAGES, "data", "coco")  # the likeliest first
_FOR_OTHER_FILES = re.compile(r"annotation|\b(anns?|instances)\b|labels|gt\b|eval|dev\b")  # label maps, or results
_SAMPLE = 50


def find_images(source: Source, names: Sequence[str]) -> tuple[Path, list[bytes]]:
    """Return the image folder, and the path of each of `names`.

    Each image is looked for in that folder, then beside the annotation file. A missing image gets an empty path.
    """
    beside = source.annotations.absolute().parent
    names = [source.prefix + name for name in names]
    last_parts = [name.replace("\\", "/").rpartition("/")[2] for name in names]
    counts = Counter(dict(zip(names, last_parts)).values())
    is_unique = [counts[part] == 1 for part in last_parts]

    def hits(folder: Path) -> tuple[int, int]:
        sample = list(zip(names, is_unique))[:: len(names) // _SAMPLE + 1]
        as_written = sum(bool(_under(bytes(folder), name)) for name, _ in sample)
        return as_written, sum(bool(unique and _without_folders(bytes(folder), name)) for name, unique in sample)

    likely, unlikely = _candidates(source, beside)
    folder = max(likely, key=hits)
    if not any(hits(folder)) and (others := [other for other in unlikely if any(hits(other))]):
        if len(others) > 1:
            raise InputError(
                f"The pictures of {source.annotations} could be in any of {first_few(others)}. Name one with --images."
            )
        folder = others[0]
    first, second = bytes(folder), bytes(beside)
    return folder, [
        _under(first, name)
        or _under(second, name.removeprefix(source.prefix))
        or (_without_folders(first, name) if unique else b"")
        for name, unique in zip(names, is_unique)
    ]


def _candidates(source: Source, beside: Path) -> tuple[list[Path], list[Path]]:
    """Return the folders that are meant for this file's images, likeliest first, and those that only mention its split.

    The second kind, such as `val_preview`, often hold something else, so they count only where there is no `images`
    folder.
    """
    if source.image_folder:
        roots = [source.image_folder.absolute()]
        general = roots + _image_folders(roots[0])
    else:
        roots = [beside, beside.parent] if "annotations" in words(beside.name) else [beside]
        general = [folder for root in roots for folder in (*_image_folders(root), root)]
    stem = source.annotations.stem
    split = split_mentioned(stem)
    subset = stem.partition("_")[2] if stem.startswith("instances_") else stem  # CVAT's images/SUBSET/
    inside = [folder for parent in general for folder in subfolders(parent)]
    # Splits often number their images alike, so a folder named after this one comes first, and wins a tie.
    own = [folder for folder in inside if folder.name == subset and folder not in roots]
    own += [folder for folder in inside if split and split_named(folder.name) == split]
    mentioning = [folder for folder in inside if split and split_mentioned(folder.name) == split]
    if any(folder.name.lower() in _ONLY_FOR_IMAGES for folder in general if folder not in roots):
        mentioning = [folder for folder in mentioning if folder.parent not in roots]

    def with_inner(folders: list[Path]) -> list[Path]:
        return [each for folder in dict.fromkeys(folders) for each in (*_image_folders(folder), folder)]

    def is_doubtful(folder: Path) -> bool:
        """Return True for folders like `val_labels` or `annotations/val`.

        They may hold the images, but more often hold other files with the same names, such as label maps.
        """
        is_below_json = folder.parent == beside and beside.parent in roots and folder not in _image_folders(beside)
        return is_below_json or (folder.name != subset and bool(_FOR_OTHER_FILES.search(" ".join(words(folder.name)))))

    likely = with_inner(own) + general
    return (likely if source.image_folder else sorted(likely, key=is_doubtful)), with_inner(mentioning)


def _image_folders(parent: Path) -> list[Path]:
    found = [folder for folder in subfolders(parent) if folder.name.lower() in _FOR_IMAGES]
    return sorted(found, key=lambda folder: _FOR_IMAGES.index(folder.name.lower()))


def _under(folder: bytes, name: str) -> bytes:
    # A name may have been written on Windows, or on a Mac, which stores accents apart from their letters.
    spellings = [name.replace("\\", "/")]
    if not name.isascii():
        spellings += [unicodedata.normalize(form, spellings[0]) for form in ("NFC", "NFD")]
    for spelling in spellings:
        if os.path.isfile(path := os.path.join(folder, spelling.encode())):  # noqa: PTH113, PTH118 (five times as fast)
            return path
    return b""


def _without_folders(folder: bytes, name: str) -> bytes:
    """Find an image whose `name` starts with another machine's folders, by dropping those one at a time.

    Return the first path that exists under `folder`, or empty bytes.
    """
    parts = path_parts(name)
    for start in range(1, len(parts)):
        if path := _under(folder, "/".join(parts[start:])):
            # If the folder just dropped exists here, the image is missing from it, and this file is another image.
            is_here = parts[start - 1] != ".." and Path(os.fsdecode(folder), parts[start - 1]).is_dir()
            return b"" if is_here else path
    return b""
