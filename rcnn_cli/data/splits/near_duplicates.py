"""Finding images so alike that a model trained on one has in effect seen the other.

A grouping is an array [I] that gives each image the row of the first image of its group.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rcnn_cli.data.dataset import TEXT, Array, Images
from rcnn_cli.data.file_names import path_parts, words
from rcnn_cli.data.groups import linked

# Correlations of thumbnails. A copy that was resized, brightened or cropped by 2% reaches the first. Photographs of
# different scenes stay under the second, and frames a second or two apart typically pass the third.
_NEAR_DUPLICATE, _NEXT_FRAME, _TYPICAL_OF_A_CLIP = 0.97, 0.9, 0.6
_TINT_TOLERANCE = 8  # of 255
_SORTS, _NEIGHBOURS = 24, 4
_CLIP_WORDS = {"frame", "frames", "clip", "video", "vid", "seq", "sequence", "mp", "mov", "avi", "mkv", "webm"}
_ENDING = re.compile(r"([_-](jpe?g|png|bmp|webp|tiff?))?\.rf\..*|\.[a-z0-9]+$", re.IGNORECASE)
# What comes before a frame's number, the number, and the rest. VoTT counts seconds, and `leftImg8bit` is only a word.
_SECONDS = re.compile(r"(.*#t=)([0-9]+)(.*)")
_FRAME = re.compile(r"(.*?)(?<![0-9])([0-9]+)([^0-9/]*|[^0-9/]*[a-z][0-9]+[a-z]+)", re.DOTALL)
_UPLOAD = re.compile(r"(?<![^/])[0-9a-f]{8}-(?=[^/]*$)")  # Label Studio's random prefix


def source_names(images: Images) -> list[str]:
    """Each name without its extension. Roboflow's augmented copies, `NAME_jpg.rf.HASH.jpg`, all give NAME."""
    return [_ENDING.sub("", "/".join(path_parts(name)), count=1) for name in images.names.tolist()]


def grouped(keys: Sequence[object] | Array) -> Array:
    """Return the grouping in which rows with equal `keys` share a group."""
    first: dict[object, int] = {}
    return np.array([first.setdefault(key, row) for row, key in enumerate(keys)], np.int64)


def merged(groups: Array, others: Array) -> Array:
    return linked(groups, np.arange(len(groups)), others)


def identical(images: Images) -> Array:
    """Return the grouping by equal pixels. An image that has not been decoded is in a group of its own."""
    return np.where(images.contents == 0, np.arange(len(images)), grouped(images.contents.tolist()))


class Looks(NamedTuple):
    """The features by which images are compared. Neither depends on an image's brightness."""

    patterns: Array  # [I, D]: the thumbnail less its mean colour, as a unit vector; zero for a blank image
    tints: Array  # [I, 3]: the mean colour less its grey

    @classmethod
    def of(cls, thumbnails: Array) -> "Looks":
        colours = thumbnails.mean((1, 2), np.float32)
        patterns = (thumbnails - colours[:, None, None]).reshape(len(thumbnails), np.prod(thumbnails.shape[1:]))
        patterns /= np.linalg.norm(patterns, axis=1, keepdims=True).clip(min=1e-3)
        return cls(patterns, colours - colours.mean(1, keepdims=True))

    def at(self, rows: Array | slice) -> "Looks":
        return Looks(self.patterns[rows], self.tints[rows])

    def likeness(self, step: int = 1) -> Array:
        """Return the correlation of each image with the one `step` rows later, or 0 if their tints differ."""
        same_tint = np.abs(self.tints[step:] - self.tints[:-step]).max(1) <= _TINT_TOLERANCE
        return np.asarray(np.einsum("id,id->i", self.patterns[step:], self.patterns[:-step]) * same_tint)


def near_duplicates(images: Images) -> Array:
    """The grouping of images that look the same, mirrored or not, in O(I log I) time.

    This is locality-sensitive hashing (Charikar 2002). Images are sorted by the sides of random planes that they lie
    on, which brings similar ones together, and each is compared with only the next few. Other planes then give a missed
    pair another chance.
    """
    count, groups = len(images), identical(images)
    looks = Looks.of(np.concatenate([images.thumbnails, images.thumbnails[:, :, ::-1]]))
    rng = np.random.default_rng(0)
    for _ in range(_SORTS):
        planes = rng.standard_normal((looks.patterns.shape[1], 64), np.float32)
        order = np.argsort(np.packbits(looks.patterns @ planes > 0, axis=1).view(">u8")[:, 0], kind="stable")
        in_order, rows = looks.at(order), order % max(1, count)
        for step in range(1, _NEIGHBOURS + 1):
            alike = in_order.likeness(step) >= _NEAR_DUPLICATE
            groups = linked(groups, rows[step:][alike], rows[:-step][alike])
    return groups


def resembles(thumbnail: Array, others: Sequence[Array]) -> bool:
    """Return True if an image is as like one of the `others` as a clip's next frame is, mirrored or not."""
    pairs = [each for other in others for view in (thumbnail, thumbnail[:, ::-1]) for each in (view, other)]
    return bool(pairs) and bool((Looks.of(np.stack(pairs)).likeness()[::2] >= _NEXT_FRAME).any())


def sequences(sources: Sequence[str]) -> dict[str, Array]:
    """Group names that differ only from their last number on. Map each shared prefix to its rows, in numeric order."""
    # Strip Label Studio's prefixes, unless all of them are only digits, and so more likely dates.
    if any(not upload[0][:-1].isdigit() for upload in map(_UPLOAD.search, sources) if upload):
        sources = [_UPLOAD.sub("", source) for source in sources]
    numbered: dict[str, list[tuple[int, str, str, int]]] = {}
    for row, source in enumerate(sources):
        if frame := _SECONDS.fullmatch(source) or _FRAME.fullmatch(source):
            prefix, number, rest = frame[1], frame[2].lstrip("0"), frame[3]
            numbered.setdefault(prefix, []).append((len(number), number, rest, row))
    return {prefix: np.array([row for *_, row in sorted(rows)]) for prefix, rows in numbered.items()}


class Kinship(NamedTuple):
    """A grouping of related images, which a split must keep on one side."""

    groups: Array
    families: list[str]  # for each image, the name of its clip or source image, as far as file names show it


def kinships(images: Images) -> list[Kinship]:
    """Return three groupings, from widest to narrowest: frames of one clip, near-duplicates, and only copies."""
    sources = source_names(images)
    copies = merged(identical(images), grouped(sources))
    looks = Looks.of(images.thumbnails)
    numbered = sequences(sources)
    alike = merged(copies, near_duplicates(images))
    steps, left, right = {}, [np.zeros(0, int)], [np.zeros(0, int)]
    for prefix, rows in numbered.items():
        likeness = looks.at(rows).likeness()
        steps[prefix] = likeness[copies[rows[1:]] != copies[rows[:-1]]]
        left.append(rows[1:][likeness >= _NEXT_FRAME])
        right.append(rows[:-1][likeness >= _NEXT_FRAME])
    alike = linked(alike, np.concatenate(left), np.concatenate(right))
    families = np.array(sources, TEXT)
    for prefix in _clips(steps):
        families[numbered[prefix]] = prefix.replace("/", " ")
    clips = np.where(images.videos == "", families, "video " + images.videos).tolist()
    return [Kinship(merged(alike, grouped(clips)), clips), Kinship(alike, sources), Kinship(copies, sources)]


def _clips(steps: dict[str, Array]) -> list[str]:
    """Return the prefixes of the sequences that are video clips. If most look like clips, all count as clips.

    `steps` has the correlations between the successive images of each sequence.
    """
    verdicts = {
        prefix: bool(np.median(likeness) >= _TYPICAL_OF_A_CLIP) for prefix, likeness in steps.items() if len(likeness)
    }
    all_are = 2 * sum(verdicts.values()) > len(verdicts) > 2
    return [prefix for prefix in steps if all_are or verdicts.get(prefix) or _names_a_clip(prefix)]


def _names_a_clip(prefix: str) -> bool:
    """Return True if `prefix` suggests video, like `match2_frame_`, or `videos/clip7/` for frames named by number."""
    folders, _, own = prefix.rpartition("/")
    return not _CLIP_WORDS.isdisjoint(words(own or folders))
