"""The images that `rcnn predict` is given: files, the folders under a folder, and the pages of a file."""

import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from rcnn_cli.data.images.bit_depth import PixelRange
from rcnn_cli.data.images.decode import JPEG_SUFFIXES, SUFFIXES, DecodedImage, ImageError, page_numbers, read_pages
from rcnn_cli.files.paths import expand_home
from rcnn_cli.inference.video import is_video
from rcnn_cli.messages import InputError, first_few, log

MARK = ".made-by-rcnn"  # in a folder of drawn images, which is then never taken for input
_UNREAD = {".heic", ".heif"}


class Page(NamedTuple):
    path: Path
    frame: int | None  # None for the only page of a file


def find_image_files(arguments: Sequence[str | Path]) -> list[Path]:
    """Each once, in order. Hidden files, and the drawings of an earlier prediction, are passed over."""
    paths = [expand_home(argument) for argument in arguments]
    if missing := [path for path in paths if not os.path.exists(path)]:  # noqa: PTH110 (`Path.exists` can raise)
        raise InputError(f"There is no such image or folder: {first_few(missing)}.")
    found = dict.fromkeys(image for path in paths for image in (_images_under(path) if path.is_dir() else [path]))
    if not found:
        raise InputError(f"There are no images in {first_few(paths)}.")
    return list(found)


def find_pages(arguments: Sequence[str], every: int = 1) -> list[Page]:
    """Of a file with several pages, `every` so many. A video is one page here, since its length may not be known."""
    pages = [page for path in find_image_files(arguments) for page in _pages_of(path)]
    return [page for page in pages if (page.frame or 0) % every == 0]


def _pages_of(path: Path) -> list[Page]:
    numbers = [0] if path.suffix.lower() in JPEG_SUFFIXES or is_video(path) else list(page_numbers(path))
    return [Page(path, number if len(numbers) > 1 else None) for number in numbers]


def _images_under(folder: Path) -> list[Path]:
    files = list(_files_under(folder))
    if unread := [file.name for file in files if file.suffix.lower() in _UNREAD]:
        log.warning(f"HEIC photographs cannot be read, and are passed over: {first_few(unread)}. Convert them to JPEG.")
    if videos := [file.name for file in files if is_video(file)]:
        log.info(f"Videos in a folder are passed over: {first_few(videos)}. Name one to detect in it.")
    return [file for file in files if file.suffix.lower() in SUFFIXES and (file.is_file() or not file.exists())]


def _files_under(folder: Path) -> Iterator[Path]:
    """Links are followed, but not into a folder that has been searched, or back up to one that holds `folder`."""

    def warn(error: OSError) -> None:
        log.warning(f"Cannot search {error.filename}: {error.strerror}.")

    seen = set(folder.resolve().parents)
    for root, folders, files in os.walk(folder, onerror=warn, followlinks=True):
        real = Path(root).resolve()
        if real in seen or (MARK in files and Path(root) != folder):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(root, name) for name in sorted(files) if not name.startswith("."))


def sources_of(pages: Sequence[Page], pixel_range: PixelRange) -> Iterator[tuple[int, Path | DecodedImage]]:
    """Each page's place, and what to give the detector for it. A file of several pages is decoded here, in one pass."""
    for path, group in groupby(range(len(pages)), lambda place: pages[place].path):
        places = list(group)
        frames = [frame for place in places if (frame := pages[place].frame) is not None]
        try:
            yield from zip(places, read_pages(path, frames, pixel_range=pixel_range) if frames else [path])
        except ImageError as error:
            log.warning(f"Cannot read all the pages of {path}: {error}.")
