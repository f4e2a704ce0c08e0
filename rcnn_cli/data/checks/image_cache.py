"""Decoding every image once before training, in parallel, and caching the result for each file on disk."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from rcnn_cli.cores import usable_cores
from rcnn_cli.data.dataset import THUMBNAIL
from rcnn_cli.data.images.decode import JPEG_SUFFIXES, DecodedImage, ImageError, ImageTooLarge, has_pages, read_image
from rcnn_cli.files.atomic import write_bytes
from rcnn_cli.files.paths import cache_folder
from rcnn_cli.progress import Progress

_AT_ONCE = 256
_VERSION = 4  # raise it when the meaning of a `Probe` changes, to invalidate existing caches


class Probe(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What decoding one image file showed."""

    stamp: tuple[int, int]  # the file's size and modification time
    size: tuple[int, int] = (0, 0)  # width and height before EXIF rotation
    orientation: int = 1
    is_deep: bool = False
    digest: int = 0
    fault: str = ""
    is_too_large: bool = False
    brightest: int = 255  # the highest pixel value, once scaled to 8 bits
    content: int = 0
    thumbnail: bytes = b""
    has_pages: bool = False


def probe_all(paths: Sequence[bytes], annotation_file: str) -> list[Probe]:
    name = hashlib.sha256(os.fsencode(Path(annotation_file).resolve())).hexdigest()[:24]
    cache_path = cache_folder() / "checks" / f"{name}-{_VERSION}.msgpack"
    known: dict[bytes, Probe] = {}
    with suppress(OSError, msgspec.DecodeError):
        known = msgspec.msgpack.decode(cache_path.read_bytes(), type=dict[bytes, Probe])
    stale = [key for key in paths if key not in known or known[key].fault or known[key].stamp != _stamp(key)]
    # Pillow decodes without holding the interpreter's lock, so threads are enough.
    with (
        ThreadPoolExecutor(min(16, usable_cores())) as pool,
        Progress("checking", len(stale), "image") as progress,
    ):
        for start in range(0, len(stale), _AT_ONCE):
            some = stale[start : start + _AT_ONCE]
            known.update(zip(some, pool.map(_probe, some)))
            progress.advance(len(some))
    if stale:
        with suppress(OSError):  # a cache that cannot be written costs only time
            write_bytes(cache_path, msgspec.msgpack.encode({key: known[key] for key in paths}))
    return [known[key] for key in paths]


def _stamp(path: bytes) -> tuple[int, int]:
    status = os.stat(path)  # noqa: PTH116 (a Path for each of 100,000 files costs more than the call)
    return status.st_size, status.st_mtime_ns


def _probe(path: bytes) -> Probe:
    stamp = _stamp(path)
    try:
        decoded = read_image(path, upright=False, least_side=32)
    except ImageError as error:
        return Probe(stamp, fault=str(error), is_too_large=isinstance(error, ImageTooLarge))
    brightest = int(np.max(decoded.image.getextrema()))
    probe = Probe(stamp, decoded.size, decoded.orientation, decoded.is_deep, decoded.digest(), brightest=brightest)
    thumbnail = decoded.image.resize(THUMBNAIL[:2], Image.Resampling.BOX).tobytes()
    is_paged = not os.fsdecode(path).lower().endswith(JPEG_SUFFIXES) and has_pages(path)
    content = _content(path, decoded, probe.digest)
    return msgspec.structs.replace(probe, content=content, thumbnail=thumbnail, has_pages=is_paged)


def _content(path: bytes, decoded: DecodedImage, digest: int) -> int:
    """Return a checksum that also covers what `digest` misses: the orientation, and detail lost in reduced decoding."""
    checksum = hashlib.sha1(repr((digest, decoded.size, decoded.orientation)).encode(), usedforsecurity=False)
    if decoded.is_deep or decoded.image.size != decoded.size:
        content = Path(os.fsdecode(path)).read_bytes()
        # Hash only what follows a JPEG's last start-of-scan marker, so that editing its metadata changes nothing.
        checksum.update(content if decoded.is_deep else content.rpartition(b"\xff\xda")[2])
    return int.from_bytes(checksum.digest()[:8])
