"""YOLO's label files: a line for each object, with its class number and then fractions of the picture's size."""

import math
import os
import re
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

from rcnn_cli.config.schema import Exif
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.checks.image_cache import probe_all
from rcnn_cli.data.formats.coco import CocoCategory
from rcnn_cli.data.formats.per_image import Records, Shape, Sheet, polygon_area, records_of, report_malformed, shapes_of
from rcnn_cli.data.formats.yolo_description import Description
from rcnn_cli.data.images.decode import is_quarter_turn
from rcnn_cli.data.segmentation import extent_xywh
from rcnn_cli.data.sources.file_tree import name_part, name_under
from rcnn_cli.files.read import read_text
from rcnn_cli.messages import InputError
from rcnn_cli.progress import Progress

_LARGEST_FRACTION = 1.5  # a box may cross the border, but a number beyond this is in some other unit
_MOST = 0.75  # of the lines; under half of small polygons pass for poses, if they lie all over the picture
_FORM = (
    "A line is a class number and then, in fractions of the picture's size, a box's centre and size "
    "(x y width height), or a polygon's points, or a box and the keypoints that `kpt_shape` gives."
)


def read_yolo(
    pairs: Sequence[tuple[str, str]],
    names: dict[int, str],
    description: Description,
    root: Path,
    exif: Exif,
    source: str,
    findings: Findings,
) -> Records:
    """Read `pairs` of a picture and its label file, which is empty text for a picture with none.

    Class k gets the category id k + 1.
    """
    sheets = _measured([picture for picture, _ in pairs], root, exif, source, findings)
    parser = _Parser(description.kpt_shape)
    with Progress("reading", len(pairs), "label file") as progress:
        for sheet, (_, label) in zip(sheets, pairs):
            sheet.shapes = parser.shapes(label, sheet.size) if label else []
            progress.advance()
    parser.report(source, findings)
    unlabelled = [sheet.name for sheet, (_, label) in zip(sheets, pairs) if sheet.path and not label]
    fix = (
        "Taken to show no objects. Labels belong in `labels`, in place of the folder `images`, or beside the pictures."
    )
    findings.group("warning", source, unlabelled, "image", "with no label file", fix)
    first_uses = {int(shape.label) - 1: shape.id for shape in reversed(list(shapes_of(sheets)))}
    if not names:
        findings.add("warning", source, "no `names` or classes.txt names its classes, so their numbers do.")
        names = {number: str(number) for number in (range(description.nc) if description.nc else first_uses)}
    unlisted = [f"{number} in {place}" for number, place in sorted(first_uses.items()) if number not in names]
    fix = f"The names are for {min(names, default=0)} to {max(names, default=0)}. Add more, or correct the labels."
    findings.group("error", source, unlisted, "class number", "with no name", fix)
    for sheet in sheets if unlisted else ():
        sheet.shapes = [shape for shape in sheet.shapes if int(shape.label) - 1 in names]
    return records_of(sheets, [_category(number, name, description) for number, name in sorted(names.items())])


def _category(number: int, name: str, description: Description) -> CocoCategory:
    category = CocoCategory(number + 1, name or str(number))
    if shape := description.kpt_shape:
        stated = description.kpt_names.get(str(number)) or description.kpt_names.get(name)
        category.keypoints = stated or [str(point) for point in range(shape[0])]
        category.kpt_shape, category.flip_idx = shape, description.flip_idx
    return category


def _measured(pictures: list[str], root: Path, exif: Exif, source: str, findings: Findings) -> list[Sheet]:
    """Return a sheet with each picture's size. The checks that follow find these decodings in the cache."""
    sheets = [Sheet(name_under(str(root), path), [], path=path if os.path.isfile(path) else "") for path in pictures]  # noqa: PTH113
    present, turned = [sheet for sheet in sheets if sheet.path], []
    for sheet, probe in zip(present, probe_all([os.fsencode(sheet.path) for sheet in present], source)):
        is_turned = is_quarter_turn(probe.orientation) and exif != "stored"
        sheet.size = probe.size[::-1] if is_turned else probe.size
        turned += [sheet.name] * (probe.orientation != 1 and exif == "auto")
    fix = "Their labels are taken to be on the upright pictures. If `rcnn check` shows otherwise, give --exif stored."
    findings.group("warning", source, turned, "image", "turned by an EXIF tag", fix)
    return sheets


class _Parser:
    """Turns label files into shapes, and collects what is wrong with them."""

    def __init__(self, kpt_shape: tuple[int, int] | None) -> None:
        self.kpt_shape = kpt_shape
        self.read = 0
        self.unreadable: list[str] = []
        self.malformed: list[str] = []
        self.with_sixth: list[str] = []
        self.like_poses: list[str] = []  # lines with a visibility in every third place, though there is no `kpt_shape`
        self.long_lines = 0
        self.polygon_lengths: set[int] = set()
        self.maybe_poses: list[str] = []  # polygons that make as much sense as a box and the points within it

    def shapes(self, path: str, size: tuple[float, float]) -> list[Shape]:
        try:
            lines = read_text(path).splitlines()
        except InputError as error:
            self.unreadable.append(str(error))
            return []
        shapes, name = [], name_part(path).encode(errors="replace").decode()
        for number, line in enumerate(lines, 1):
            try:
                if values := _numbers(line):
                    shapes.append(self._shape(f"{name}:{number}", values, *size))
            except ValueError as error:
                self.malformed.append(f"{name}:{number} {error}")
        self.read += len(shapes)
        return shapes

    def _shape(self, id: str, values: list[float], width: float, height: float) -> Shape:
        number, *fractions = values
        count = len(fractions)
        if not (0 <= number < 1e9 and number.is_integer()):
            raise ValueError("does not start with a class number")
        is_pose = self.kpt_shape is not None and count == 4 + math.prod(self.kpt_shape)
        if count > 5 and not self.kpt_shape:
            self.long_lines += 1
            self.like_poses += [id] * (count % 3 == 1 and set(fractions[6::3]) <= {0, 1, 2})
        is_polygon = count >= 6 and count % 2 == 0 and not self.kpt_shape
        if not (count in (4, 5) or is_pose or is_polygon):
            raise ValueError(f"has {count + 1} numbers")
        outline = fractions if is_polygon else fractions[:4]
        if max(outline) > _LARGEST_FRACTION or min(outline) < -_LARGEST_FRACTION:
            raise ValueError("is not in fractions")
        if is_polygon:
            self.polygon_lengths.add(count)
            self.maybe_poses += [id] * (len(self.polygon_lengths) == 1 and _could_be_pose(fractions))
            polygon = [value * side for value, side in zip(fractions, (width, height) * (count // 2))]
            left, top, across, down = extent_xywh([polygon])
            return Shape(id, int(number) + 1, (left, top, across, down), [polygon], polygon_area(polygon) or None)
        x, y, across, down = outline
        shape = Shape(
            id, int(number) + 1, ((x - across / 2) * width, (y - down / 2) * height, across * width, down * height)
        )
        if self.kpt_shape and is_pose:
            shape.keypoints = _keypoints(fractions[4:], self.kpt_shape[1], width, height)
        elif count == 5:
            self.with_sixth.append(id)
        return shape

    def report(self, source: str, findings: Findings) -> None:
        findings.group("error", source, self.unreadable, "label file", "that cannot be read", "Mend or remove them.")
        fix = "their number in data.yaml, as in `kpt_shape: [17, 3]`, or `[17, 2]` if each is only an x and a y."
        if len(self.like_poses) == self.long_lines > 0:
            findings.group("error", source, self.like_poses, "line", "with what look like keypoints", f"Give {fix}")
        else:
            report_malformed(self.malformed, self.read, "line", _FORM, source, findings)
            if len(self.polygon_lengths) == 1 and len(self.maybe_poses) > _MOST * self.long_lines:
                what, fix = "that could be a box and its keypoints", f"Read as polygons. For keypoints, give {fix}"
                findings.group("warning", source, self.maybe_poses, "line", what, fix)
        fix = "It is taken for a score or a track's id, and ignored."
        findings.group("warning", source, self.with_sixth, "line", "with a sixth number", fix)


def _numbers(line: str) -> list[float]:
    try:
        values = list(map(float, line.split()))
    except ValueError:
        # Scripts and spreadsheets also write commas: between the numbers, or as the decimal point.
        line = line.partition("#")[0].strip().rstrip(",;")
        fields = re.split(r",?\s+|\s*;\s*", line) if re.search(r"[\s;]", line) else line.split(",")
        try:
            values = [float(field.replace(",", ".")) for field in fields if field]
        except ValueError:
            raise ValueError("is not all numbers") from None
    if not math.isfinite(sum(values)):
        raise ValueError("is not all numbers")
    return values


def _keypoints(values: list[float], columns: int, width: float, height: float) -> list[float]:
    """Convert to COCO's x, y and visibility. With two columns, a negative point or `0 0` is absent."""
    points = []
    for start in range(0, len(values), columns):
        x, y = values[start : start + 2]
        visibility = values[start + 2] if columns == 3 else 2.0 * (min(x, y) >= 0 and max(x, y) > 0)
        points += [x * width, y * height, int(visibility) if visibility.is_integer() else visibility]
    return points


def _could_be_pose(fractions: list[float]) -> bool:
    """Return True if the first four numbers are a box on the picture, and the rest are points in or near that box."""
    x, y, across, down, *rest = fractions
    # An oriented box's diagonals have the same middle.
    is_oriented_box = (
        len(rest) == 4 and math.dist((x + rest[0], y + rest[1]), (across + rest[2], down + rest[3])) < 1e-3
    )
    if is_oriented_box or max(abs(x - 0.5) + across / 2, abs(y - 0.5) + down / 2) > 0.51:
        return False
    readings = (_keypoints(rest, columns, 1, 1) for columns in (2, 3) if len(rest) % columns == 0)
    return any(
        all(seen < 0.5 or (abs(u - x) < 0.6 * across and abs(v - y) < 0.6 * down) for u, v, seen in batched(points, 3))
        for points in readings
    )
