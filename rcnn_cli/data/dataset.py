"""A data set as a few flat arrays.

They take a tenth of the memory of a record for each object, and forked workers share them, which they cannot do with
Python objects: reading one changes its reference count, and so copies its page.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rcnn_cli.messages import InputError, first_few

Array = NDArray[Any]
Id = int | float | str
TEXT = np.dtypes.StringDType()
THUMBNAIL = (8, 8, 3)


@dataclass(frozen=True)
class Ragged:
    """Rows of different lengths, which are slices of one array."""

    values: Array
    spans: Array  # [rows, 2]

    @classmethod
    def of(cls, values: Array, lengths: Sequence[int] | Array) -> Self:
        ends = np.cumsum(lengths, dtype=np.int64)
        return cls(values, np.stack([ends - np.asarray(lengths, np.int64), ends], 1))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        starts = np.cumsum([0, *(len(part.values) for part in parts)])
        spans = [part.spans + start for part, start in zip(parts, starts)]
        return cls(np.concatenate([part.values for part in parts]), np.concatenate(spans))

    @property
    def lengths(self) -> Array:
        return self.spans[:, 1] - self.spans[:, 0]

    def row(self, index: int) -> Array:
        return self.values[slice(*self.spans[index])]

    def flat(self) -> tuple[Array, Array]:
        """Return the values of all rows, concatenated, and the row index of each value."""
        rows = np.repeat(np.arange(len(self.spans)), self.lengths)
        skipped = self.spans[:, 1] - np.cumsum(self.lengths)
        return self.values[np.arange(len(rows)) + skipped[rows]], rows

    def __getitem__(self, rows: Array | slice) -> Self:
        return replace(self, spans=self.spans[rows])


@dataclass(frozen=True)
class Table:
    """A dataclass whose fields are columns of equal length. Indexing it selects the same rows from every column."""

    def __getitem__(self, rows: Array | slice) -> Self:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        columns = [[getattr(part, column.name) for part in parts] for column in fields(cls)]
        return cls(*(Ragged.joined(each) if isinstance(each[0], Ragged) else np.concatenate(each) for each in columns))


@dataclass(frozen=True)
class Images(Table):
    ids: Array  # the annotation file's image ids, as JSON text
    names: Array  # the file's `file_name`
    is_annotated: Array  # it has annotations in the file, even if the checks have since dropped them all
    paths: Array  # as bytes, because a path need not be valid Unicode
    sizes: Array  # [I, 2], width and height of the decoded image
    upright: Array  # it is read with its EXIF orientation applied
    box_scales: Array  # [I, 2], the image's pixels for each unit of the file's coordinates
    digests: Array  # checksum of a reduced, unrotated decoding; this and the next two are 0 until images are checked
    contents: Array  # a checksum that is equal for images with the same pixels and orientation
    thumbnails: Array  # [I, *THUMBNAIL]
    videos: Array  # the file's `video_id`, or empty text
    is_federated: Array  # as in LVIS: only the classes that it has or lists as absent were looked for
    absent: Ragged  # the labels that it is known not to have
    incomplete: Ragged  # the labels of which it has more objects than are annotated
    proposals: Ragged  # precomputed proposals, [P, 4] for each image

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def annotated_sizes(self) -> Array:
        """Each image's width and height [I, 2] in the annotation file's coordinates (see `box_scales`)."""
        sizes: Array = self.sizes / self.box_scales
        return sizes

    @property
    def mask_sizes(self) -> Array:
        """The same in whole pixels, which is the grid that the image's masks are drawn on."""
        return self.annotated_sizes.round().astype(int)

    def corners(self, boxes_xywh: Array, images: Array | int) -> Array:
        """Convert xywh boxes in the annotation file's coordinates to xyxy in the pixels of their `images`."""
        low = boxes_xywh[:, :2]
        scales = self.box_scales[images]
        return np.concatenate([low * scales, (low + boxes_xywh[:, 2:]) * scales], 1)

    def own_ids(self) -> list[Id]:
        ids: list[Id] = json.loads(f"[{','.join(self.ids.tolist())}]")
        return ids


@dataclass(frozen=True)
class Objects(Table):
    """The annotations, one row each, sorted by image and within an image in the file's order."""

    ids: Array  # for messages only
    images: Array  # rows of `Images`
    labels: Array  # from 1
    boxes_xywh: Array  # float64, in the file's coordinates
    areas: Array
    is_crowd: Array
    is_ignored: Array
    masks: Ragged  # the `segmentation` as JSON bytes, if masks were asked for
    is_difficult: Array  # as in Pascal VOC: trained on, but neither right nor wrong in scoring
    places: Array  # in the file's list of annotations
    keypoints: (
        Array  # [N, J, 3]: x and y as the boxes have them, and 0 if unlabelled; J is 0 unless they were asked for
    )

    def __len__(self) -> int:
        return len(self.ids)


class Skeleton(NamedTuple):
    """What a data set says of its keypoints."""

    names: tuple[str, ...] = ()  # or their numbers from 0
    flip_idx: tuple[int, ...] = ()  # the place of each one's twin in a mirror; empty if that is not known
    lines: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Dataset:
    files: tuple[str, ...]  # the annotation files that it was read from
    classes: tuple[str, ...]  # label k is classes[k - 1]
    categories: tuple[tuple[Id, str], ...]  # (category id, class name), in the annotation file's order
    images: Images
    objects: Objects
    frequencies: dict[str, str] = field(default_factory=dict)  # LVIS's `r`, `c` or `f` for each class
    skeleton: Skeleton = Skeleton()  # noqa: RUF009
    file_keypoints: tuple[str, ...] = ()  # their names in the annotation file's order, if that is not the skeleton's
    decoded_folder: Path | None = None  # where a run keeps its large pictures; see loading/regions.py

    @property
    def source(self) -> str:
        """The paths of the annotation files, joined for use in messages."""
        return " + ".join(self.files)

    def objects_of(self, image: int) -> Objects:
        return self.objects[slice(*np.searchsorted(self.objects.images, [image, image + 1]))]

    def object_counts(self) -> Array:
        return np.bincount(self.objects.images, minlength=len(self.images))

    def without_crowds(self) -> "Dataset":
        return self.with_objects(~self.objects.is_crowd)

    def with_objects(self, kept: Array) -> Self:
        return replace(self, objects=self.objects[kept])

    def with_images(self, kept: Array) -> Self:
        """Keep only the images where the mask `kept` [I] is True, and their objects."""
        objects = self.objects[kept[self.objects.images]]
        objects = replace(objects, images=(np.cumsum(kept) - 1)[objects.images])
        return replace(self, images=self.images[kept], objects=objects)

    def with_classes(self, classes: Sequence[str]) -> Self:
        """Renumber the labels to follow the order of `classes`, which must include every annotated class."""
        places = {name: label for label, name in enumerate(classes, 1)}
        new = np.array([0, *(places.get(name, 0) for name in self.classes)])
        absent, incomplete = (
            replace(labels, values=new[labels.values]) for labels in (self.images.absent, self.images.incomplete)
        )
        return replace(
            self,
            classes=tuple(classes),
            images=replace(self.images, absent=absent, incomplete=incomplete),
            objects=replace(self.objects, labels=new[self.objects.labels]),
        )

    def with_names(self, new: Mapping[str, str]) -> Self:
        """Rename the classes that are keys of `new`."""
        return replace(
            self,
            classes=tuple(new.get(name, name) for name in self.classes),
            categories=tuple((id, new.get(name, name)) for id, name in self.categories),
            frequencies={new.get(name, name): kind for name, kind in self.frequencies.items()},
        )

    def with_skeleton(self, other: Skeleton, owner: str) -> Self:
        """Reorder the keypoints to follow those of `owner`: by name, or by place if either has only numbers."""
        ours, theirs = self.skeleton.names, other.names
        if not len(self.objects):
            return replace(self, skeleton=other, objects=replace(self.objects, keypoints=np.zeros((0, len(theirs), 3))))
        by_place = ours == theirs or tuple(map(str, range(len(ours)))) in (ours, theirs)
        if len(ours) != len(theirs) or not (by_place or sorted(ours) == sorted(theirs)):
            raise InputError(
                f"{self.source} has the keypoints {first_few(ours, 20)}, but {owner} has {first_few(theirs, 20)}."
            )
        if by_place:
            return replace(self, skeleton=other)
        objects = replace(self.objects, keypoints=self.objects.keypoints[:, list(map(ours.index, theirs))])
        return replace(self, skeleton=other, objects=objects, file_keypoints=self.file_keypoints or ours)

    def category_ids(self) -> dict[str, Id]:
        """Map each class name to its category id in the annotation file: the first, if several share the name."""
        return {name: id for id, name in reversed(self.categories)}

    def annotated_classes(self) -> list[str]:
        return [self.classes[label - 1] for label in np.unique(self.objects.labels)]


def match_classes(names: Sequence[str], known: Sequence[str]) -> dict[str, str]:
    """Map each of `names` to the `known` class of the same name, or else the only one that differs just in case.

    Names with no match are left out.
    """
    exact = set(names) & set(known)
    ours, theirs = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for by_fold, side in ((ours, names), (theirs, known)):
        for name in set(side) - exact:
            by_fold[name.casefold()].append(name)
    alike = {some[0]: theirs[fold][0] for fold, some in ours.items() if len(some) == len(theirs[fold]) == 1}
    return {name: alike.get(name, name) for name in names if name in exact or name in alike}


def union(datasets: Sequence[Dataset]) -> Dataset:
    """Concatenate `datasets`, merging classes that have the same name."""
    if len(datasets) == 1:
        return datasets[0]
    classes = tuple(dict.fromkeys(name for dataset in datasets for name in dataset.classes))
    starts = np.cumsum([0, *(len(dataset.images) for dataset in datasets)])
    fullest = max(
        datasets, key=lambda each: (any(not name.isdigit() for name in each.skeleton.names), *map(len, each.skeleton))
    )
    parts = [each.with_classes(classes).with_skeleton(fullest.skeleton, fullest.source) for each in datasets]
    objects = [replace(part.objects, images=part.objects.images + start) for part, start in zip(parts, starts)]
    return Dataset(
        files=tuple(file for dataset in datasets for file in dataset.files),
        classes=classes,
        categories=tuple(enumerate(classes, 1)),
        images=Images.joined([part.images for part in parts]),
        objects=Objects.joined(objects),
        frequencies={name: kind for part in parts for name, kind in part.frequencies.items()},
        skeleton=fullest.skeleton,
    )
