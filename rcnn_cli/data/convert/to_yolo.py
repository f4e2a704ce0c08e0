"""A data set in Ultralytics' layout: `data.yaml`, `images/SPLIT/` and `labels/SPLIT/`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import PurePosixPath

import numpy as np
import yaml
from hotcoco import mask as rle_ops

from rcnn_cli.data.checks.boxes import clipped
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.convert.outlines import joined, traced
from rcnn_cli.data.convert.parts import Files, Part, Record, classes_of, picture_names
from rcnn_cli.data.dataset import Array
from rcnn_cli.data.segmentation import UNREADABLE, Rle, as_rle, extent_xywh, fits, parse_mask


def yolo_files(parts: Sequence[Part], findings: Findings) -> Files:
    classes = classes_of(parts)
    points = max(len(part.keypoints(record)) // 3 for part in parts for record in [{}, *part.object_records()])
    is_flat = any(category.get("kpt_shape") == [points, 2] for category in classes.values())
    kpt_shape = (points, 2 if is_flat else 3)
    # Ultralytics trains on masks only if every object has one.
    as_polygons = not points and any(outline is not None for part in parts for outline in _outlines(part))
    splits = list(dict.fromkeys(part.split for part in parts))
    files: Files = {}
    for split in splits:
        own = [part for part in parts if part.split == split]
        for part, names in zip(own, picture_names(own, by_stem=True)):
            texts = _label_texts(part, list(classes), kpt_shape, as_polygons, findings)
            for name, path, text in zip(names, part.picture_paths(), texts):
                name = name.replace("images/", "images_")  # a second such folder would be taken for the labels' twin
                files[f"images/{split}/{name}"] = path
                files[f"labels/{split}/{PurePosixPath(name).with_suffix('.txt')}"] = text.encode()
    return files | {"data.yaml": _description(splits, classes, kpt_shape)}


def _description(splits: Sequence[str], classes: dict[str, Record], kpt_shape: tuple[int, int]) -> bytes:
    """With no `path`, Ultralytics starts from the file's own folder, so the data set can be moved."""
    content: Record = {"train" if split == "all" else split: f"images/{split}" for split in splits}
    if "train" in content:
        content.setdefault("val", content["train"])  # Ultralytics demands the key
    content |= {"nc": len(classes), "names": dict(enumerate(classes))}
    if kpt_shape[0]:
        content["kpt_shape"] = list(kpt_shape)
        if flips := [category["flip_idx"] for category in classes.values() if category.get("flip_idx")]:
            content["flip_idx"] = flips[0]
        names = {number: category.get("keypoints") for number, category in enumerate(classes.values())}
        unnamed = [str(point) for point in range(kpt_shape[0])]
        if named := {number: some for number, some in names.items() if some and some != unnamed}:
            content["kpt_names"] = named
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True, encoding="utf-8")


def _label_texts(
    part: Part, classes: list[str], kpt_shape: tuple[int, int], as_polygons: bool, findings: Findings
) -> list[str]:
    """Return the content of each image's label file, and report what YOLO cannot hold."""
    dataset, records, image_sizes = part.dataset.with_classes(classes), part.object_records(), part.mask_sizes()
    objects = dataset.objects
    sizes, inside = dataset.images.annotated_sizes[objects.images], clipped(dataset)
    is_crowd, is_empty = objects.is_crowd, inside[:, 2:].min(1) <= 0
    kept = ~is_crowd & ~is_empty
    fractions = _centred(objects.boxes_xywh, sizes)
    is_clipped = ((fractions < 0) | (fractions > 1)).any(1)  # Ultralytics would drop the whole image
    fractions[is_clipped] = _centred(inside, sizes)[is_clipped]
    outlines = list(_outlines(part))
    has_mask = kept & np.array([outline is not None for outline in outlines], bool)
    lines: list[list[str]] = [[] for _ in image_sizes]
    is_moved, loses_points = np.zeros((2, len(objects)), bool)
    for row in np.flatnonzero(kept).tolist():
        numbers = fractions[row]
        if kpt_shape[0]:
            points, loses_points[row] = _pose(part.keypoints(records[row]), kpt_shape, sizes[row])
            numbers = np.append(numbers, points)
        elif as_polygons:
            outline = _corners(inside[row]) if (found := outlines[row]) is None else found.clip(0, sizes[row])
            is_moved[row] = np.abs(extent_xywh([outline.ravel().tolist()]) - inside[row]).max() > 1
            numbers = (outline / sizes[row]).ravel()
        lines[objects.images[row]].append(_line(int(objects.labels[row]) - 1, numbers))
    losses = {
        ("marked `iscrowd`", "Left out: YOLO has no crowds."): is_crowd,
        ("with no extent on the picture", "Left out."): is_empty & ~is_crowd,
        ("marked `difficult` or `ignore`", "Written as ordinary objects."): kept
        & (objects.is_difficult | objects.is_ignored),
        ("far across the border", "Clipped to the picture."): kept & is_clipped,
        ("with a mask", "A YOLO line holds keypoints or a mask, and the keypoints are written."): has_mask
        & (not as_polygons),
        ("with a keypoint outside the picture", "That point is written as unlabelled."): loses_points,
        ("with no mask, beside others with one", "Written as four corners."): kept & as_polygons & ~has_mask,
        ("whose box is not its mask's extent", "A YOLO line holds only the mask."): is_moved,
    }
    for (what, outcome), marked in losses.items():
        findings.group("warning", dataset.source, objects.ids[marked], "object", what, outcome)
    return ["".join(some) for some in lines]


def _line(number: int, fractions: Array) -> str:
    written = (f"{value:.8f}".rstrip("0").rstrip(".") for value in (fractions.round(8) + 0.0).tolist())
    return f"{number} {' '.join(written)}\n"


def _centred(boxes_xywh: Array, sizes: Array) -> Array:
    return np.hstack([(boxes_xywh[:, :2] + boxes_xywh[:, 2:] / 2) / sizes, boxes_xywh[:, 2:] / sizes])


def _corners(box_xywh: Array) -> Array:
    return np.asarray(box_xywh[:2] + box_xywh[2:] * np.array([[0, 0], [1, 0], [1, 1], [0, 1]]))


def _pose(keypoints: list[float], kpt_shape: tuple[int, int], size: Array) -> tuple[Array, bool]:
    """Return a line's points, and whether a labelled one was dropped for lying outside the picture.

    Every line has the same number of points, so a class with fewer is padded with absent ones, which are zeros.
    """
    points = np.zeros((kpt_shape[0], 3))
    points[: len(keypoints) // 3] = np.reshape(keypoints, (-1, 3)) / [*size, 1]
    is_labelled = points[:, 2] > 0
    is_outside = ((points[:, :2] < 0) | (points[:, :2] > 1)).any(1)  # Ultralytics would drop the whole image
    points[is_outside | (~is_labelled & (kpt_shape[1] == 2))] = 0
    return points[:, : kpt_shape[1]], bool((is_labelled & is_outside).any())


def _outlines(part: Part) -> Iterator[Array | None]:
    objects, image_sizes = part.dataset.objects, part.mask_sizes()
    for row, image in enumerate(objects.images.tolist()):
        yield None if objects.is_crowd[row] else _outline(objects.masks.row(row), image_sizes[image])


def _outline(written: Array, image_size: list[int]) -> Array | None:
    """Return a mask as one polygon [P, 2], or None if there is no usable mask."""
    with suppress(*UNREADABLE):
        if not fits(mask := parse_mask(written), image_size):
            return None
        rings = _traced(mask, image_size) if isinstance(mask, Rle) else [np.reshape(part, (-1, 2)) for part in mask]
        return joined(rings) if rings else None
    return None


def _traced(mask: Rle, image_size: list[int]) -> list[Array]:
    left, top, width, height = map(int, extent_xywh(mask))
    return traced(rle_ops.decode(as_rle(mask, *image_size))[top : top + height, left : left + width], left, top)
