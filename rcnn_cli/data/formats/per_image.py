"""What the formats with a label file for each image share: their images and objects, as a COCO file's records."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.formats.coco import ABSENT, CocoAnnotation, CocoCategory, CocoFile, CocoImage
from rcnn_cli.data.segmentation import Polygons, Rle

Box = tuple[float, float, float, float]  # xywh in pixels


class Shape(Struct, gc=False):
    """One labelled object."""

    id: str  # its file and its place there, for messages
    label: str | int  # its class's name, or its category id
    box: Box
    mask: Polygons | Rle | None = None
    area: float | None = None  # if not the box's
    keypoints: list[float] | None = None
    is_difficult: bool = False
    rotation: float = 0  # CVAT's, in degrees about the box's centre


class Sheet(Struct, gc=False):
    """One image with its objects."""

    name: str
    shapes: list[Shape]
    size: tuple[float, float] = (0, 0)  # width and height, or zeros if they are not known
    path: str = ""  # empty if the picture is missing


class Records(NamedTuple):
    """A split in COCO's terms, and what a COCO file has no field for."""

    file: CocoFile
    paths: list[bytes] | None = None  # of each image; None where they have to be looked for


def records_of(sheets: Sequence[Sheet], categories: list[CocoCategory]) -> Records:
    """Number the images from 1 in the order of their names."""
    ids = {category.name: category.id for category in categories}
    sheets = sorted(sheets, key=lambda sheet: sheet.name)
    images = [CocoImage(id, sheet.name, *sheet.size) for id, sheet in enumerate(sheets, 1)]
    annotations = [
        CocoAnnotation(
            id,
            shape.id,
            ids[shape.label] if isinstance(shape.label, str) else shape.label,
            shape.box,
            shape.area,
            iscrowd=shape.is_difficult or None,
            is_difficult=1 if shape.is_difficult else None,
            segmentation=_raw(shape.mask),
            attributes=_raw(shape.rotation and {"rotation": shape.rotation}),
            keypoints=_raw(shape.keypoints),
        )
        for id, sheet in enumerate(sheets, 1)
        for shape in sheet.shapes
    ]
    return Records(CocoFile(images, annotations, categories), [os.fsencode(sheet.path) for sheet in sheets])


def shapes_of(sheets: Iterable[Sheet]) -> Iterable[Shape]:
    return (shape for sheet in sheets for shape in sheet.shapes)


def _raw(value: object) -> Raw:
    return Raw(msgspec.json.encode(value)) if value else ABSENT


def polygon_area(polygon: Sequence[float]) -> float:
    """The shoelace formula, for a flat x, y, x, y, ..."""
    xs, ys = polygon[::2], polygon[1::2]
    return abs(sum(xs[place - 1] * ys[place] - xs[place] * ys[place - 1] for place in range(len(xs)))) / 2


def report_malformed(faults: Sequence[str], read: int, noun: str, form: str, source: str, findings: Findings) -> None:
    """A few malformed objects are left out, as COCO's are. If most are, the files are in some other format."""
    if len(faults) >= read:
        findings.group("error", source, faults, noun, "that cannot be read", form)
    else:
        findings.group("warning", source, faults, noun, "that cannot be read", f"Left out. {form}")
