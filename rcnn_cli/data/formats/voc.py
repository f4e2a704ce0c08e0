"""Pascal VOC's XML files, as the challenge, labelImg, CVAT and Roboflow write them."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from rcnn_cli.data.formats.per_image import Shape, Sheet
from rcnn_cli.files.read import read_xml
from rcnn_cli.messages import InputError

FORM = "An <object> needs a <name>, and a <bndbox> with <xmin>, <ymin>, <xmax> and <ymax> in pixels."


def read_voc(path: Path, malformed: list[str]) -> Sheet:
    """Read one image's file, and add the objects that cannot be read to `malformed`."""
    root = read_xml(path)
    if root.tag != "annotation":
        raise InputError(f"{path} is not a Pascal VOC file: it starts with <{root.tag}>, not <annotation>.")
    # VOC counts pixels from 1, and a box includes its last pixel. CVAT, known by its <source>, gives the box's edges.
    offset = 0 if _text(root, "source/annotation") == _text(root, "source/image") == "Unknown" else 1
    shapes = []
    for number, element in enumerate(root.iter("object"), 1):  # a <part>, such as a person's hand, is not an object
        try:
            shapes.append(_shape(f"{path.name}:{number}", element, offset))
        except ValueError as error:
            malformed.append(f"{path.name}:{number} {error}")
    width, height = (_number(root.find("size"), side) for side in ("width", "height"))
    return Sheet(_text(root, "filename"), shapes, (width, height) if width > 0 and height > 0 else (0, 0))


def _shape(id: str, element: Element, offset: int) -> Shape:
    if not (name := _text(element, "name")):
        raise ValueError("has no name")
    box = element.find("bndbox")
    left, top, right, bottom = corners = [_number(box, corner) for corner in ("xmin", "ymin", "xmax", "ymax")]
    if not math.isfinite(sum(corners)):
        raise ValueError("lacks one of the four corners")
    if max(corners) <= 1 and not all(corner.is_integer() for corner in corners):
        raise ValueError("is in fractions of the picture")
    (left, right), (top, bottom) = sorted((left, right)), sorted((top, bottom))
    is_difficult = _text(element, "difficult").lower() in ("1", "1.0", "true", "yes")
    degrees = _number(element, "attributes/attribute[name='rotation']/value")
    box_xywh = left - offset, top - offset, right - left + offset, bottom - top + offset
    return Shape(id, name, box_xywh, is_difficult=is_difficult, rotation=degrees if math.isfinite(degrees) else 0)


def _text(parent: Element | None, tag: str) -> str:
    return "" if parent is None else parent.findtext(tag, "").strip()


def _number(parent: Element | None, tag: str) -> float:
    try:
        return float(_text(parent, tag))
    except ValueError:
        return math.nan
