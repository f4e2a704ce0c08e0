"""`split.json`: the images that a run trained and validated on, recorded so that they are recognised in edited data."""

from pathlib import Path
from typing import Annotated, Self

import msgspec
import numpy as np

from rcnn_cli.data.dataset import Array, Dataset, Images
from rcnn_cli.data.file_names import path_parts
from rcnn_cli.files.atomic import write_bytes
from rcnn_cli.files.read import read_json, require_known_version

SPLIT = "split.json"
FORMAT_VERSION = 1


class Member(msgspec.Struct, frozen=True, gc=False):
    file_name: str
    pixels: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]  # a checksum


class Split(msgspec.Struct, frozen=True):
    held_out: bool  # the validation images were taken from the training files
    train: list[Member]
    val: list[Member]
    format_version: int = FORMAT_VERSION

    @classmethod
    def of(cls, train: Dataset, val: Dataset, held_out: bool) -> Self:
        return cls(held_out, _members(train.images), _members(val.images))

    def write(self, folder: Path) -> None:
        write_bytes(folder / SPLIT, msgspec.json.encode(self))

    def same_pixels(self, images: Images) -> tuple[Array, Array]:
        """Return two masks over `images`: those identical to a training image, and those to a validation image."""
        return np.isin(images.contents, _contents(self.train)), np.isin(images.contents, _contents(self.val))

    def sides(self, images: Images) -> tuple[Array, Array]:
        """Return masks of the `images` used for training and for validation, matched by pixels or else by name."""
        trained, validated = self.same_pixels(images)
        unknown = np.flatnonzero(~trained & ~validated)
        present = set(images.contents.tolist())
        names = [path_parts(name) for name in images.names[unknown].tolist()]
        for side, members in ((trained, self.train), (validated, self.val)):
            lost = {path_parts(each.file_name) for each in members if int(each.pixels, 16) not in present}
            side[unknown] = [name in lost for name in names]
        return trained, validated

    def held(self, images: Images) -> Array:
        """Return a mask of the `images` held out from training. It is all False if there were too few to split."""
        trained, validated = self.sides(images)
        return validated & ~(trained & validated).any()

    def recognised(self, images: Images) -> tuple[Array, Array]:
        """Return `same_pixels(images)`, or match by name if the images have not been decoded."""
        return self.same_pixels(images) if images.contents.any() else self.sides(images)

    def describes(self, images: Images) -> bool:
        """Return True if `images` are the data that was split, and not other images with the same names."""
        trained, validated = self.recognised(images)
        return self.held_out and bool(trained.any()) and 2 * int(validated.sum()) >= len(self.val)


def read_split(folder: Path) -> Split:
    split = read_json(folder / SPLIT, Split, "a run's split")
    require_known_version(folder / SPLIT, split.format_version, FORMAT_VERSION)
    return split


def _members(images: Images) -> list[Member]:
    return [Member(name, f"{content:016x}") for name, content in zip(images.names.tolist(), images.contents.tolist())]


def _contents(members: list[Member]) -> Array:
    return np.array([int(member.pixels, 16) for member in members], np.uint64)
