"""Close-ups of each class's confident false alarms, its misses and its suspect labels."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from rcnn_cli.cores import usable_cores
from rcnn_cli.data.dataset import Array, Dataset
from rcnn_cli.data.file_names import without_local_folders
from rcnn_cli.data.images.decode import HUGE
from rcnn_cli.data.loading.prefetch import prefetched
from rcnn_cli.metrics import lost_ap, suspects
from rcnn_cli.metrics.summary import Analysis
from rcnn_cli.report.embedded_images import data_url, picture_of

Record = dict[str, Any]
Shelf = tuple[int, str]  # a label, and `false`, `missed` or `suspect`
_MOST_ON_A_SHELF, _MOST_CROPS = 16, 720
_SIDE, _BYTES = 128, 4_500  # so the crops take at most 4.3 MB of the page
_CONTEXT, _LEAST_WINDOW = 1.5, 32  # a crop's side: this times that of its boxes, and at least so many pixels


class _Case(NamedTuple):
    shelf: Shelf
    object: int  # this row and the next are -1 where there is none
    detection: int
    caption: str


def galleries(dataset: Dataset, analysis: Analysis) -> dict[Shelf, list[Record]]:
    """Return each shelf's crops, the most telling first. With many classes, each shelf has fewer."""
    on_shelf, ranked = Counter[Shelf](), list[tuple[int, _Case]]()
    for case in _cases(dataset, analysis):
        on_shelf[case.shelf] += 1
        if on_shelf[case.shelf] <= _MOST_ON_A_SHELF:
            ranked.append((on_shelf[case.shelf], case))
    cases = [case for _, case in sorted(ranked, key=lambda each: each[0])[:_MOST_CROPS]]
    by_image = defaultdict[int, list[_Case]](list)
    for case in cases:
        of_label = case.object >= 0
        by_image[dataset.objects.images[case.object] if of_label else analysis.results.images[case.detection]] += [case]
    threads = 1 if dataset.images.sizes.prod(1).max() > HUGE else min(4, usable_cores())
    made = prefetched(partial(_crops, dataset, analysis), by_image.items(), threads)  # each picture is decoded once
    crops = {case: crop for some in made for case, crop in some}
    shelves = defaultdict(list)
    for case in filter(crops.__contains__, cases):
        shelves[case.shelf].append(crops[case])
    return dict(shelves)


def _cases(dataset: Dataset, analysis: Analysis) -> Iterator[_Case]:
    objects, results, mistakes = dataset.objects, analysis.results, analysis.mistakes
    assert mistakes
    names = ["", *dataset.classes]
    for row in np.flatnonzero(analysis.verdicts.false_positive).tolist():
        kind, meant = lost_ap.KINDS[mistakes.kinds[row]], int(mistakes.meant[row])
        what = f"labelled {names[objects.labels[meant]]}" if kind == "wrong_class" else kind.replace("_", " ")
        yield _Case((int(results.labels[row]), "false"), meant, row, f"{results.scores[row]:.2f}, {what}")
    missed = np.flatnonzero(analysis.verdicts.missed)
    for row in missed[np.argsort(-objects.areas[missed], kind="stable")].tolist():  # the plainest to see come first
        size = "{:.0f} x {:.0f}".format(*objects.boxes_xywh[row, 2:])
        yield _Case((int(objects.labels[row]), "missed"), row, -1, size)
    if doubted := analysis.suspects:
        for place, row, detection in zip(doubted.kinds, doubted.objects.tolist(), doubted.detections.tolist()):
            kind, label = suspects.KINDS[place], objects.labels[row] if row >= 0 else results.labels[detection]
            what = f"{names[results.labels[detection]]}?" if kind == "wrong_class" else kind.replace("_", " ")
            yield _Case((int(label), "suspect"), row, detection, what)


def _crops(dataset: Dataset, analysis: Analysis, work: tuple[int, list[_Case]]) -> list[tuple[_Case, Record]]:
    images, (image, cases) = dataset.images, work
    if not (images.paths[image] and images.sizes[image].all()):
        return []
    boxes = [
        {
            name: images.corners(table.boxes_xywh[[row]], image)[0].clip(0, np.tile(images.sizes[image], 2))
            for name, table, row in (
                ("label", dataset.objects, case.object),
                ("found", analysis.results, case.detection),
            )
            if row >= 0
        }
        for case in cases
    ]
    windows = [_window(np.array(list(some.values()))) for some in boxes]
    if not (picture := picture_of(images, image, images.sizes[image].min() * _SIDE / min(side for _, side in windows))):
        return []
    zoom, name = picture.width / images.sizes[image, 0], without_local_folders(images.names[image])
    return [
        (case, {"name": name, "caption": case.caption} | _crop(picture, zoom, *window, some))
        for case, window, some in zip(cases, windows, boxes)
    ]


def _window(boxes: Array) -> tuple[Array, float]:
    """The top left corner and the side of a square around `boxes`."""
    low, high = boxes[:, :2].min(0), boxes[:, 2:].max(0)
    side = max(_CONTEXT * float((high - low).max()), _LEAST_WINDOW)
    return (low + high - side) / 2, side


def _crop(picture: Image.Image, zoom: float, corner: Array, side: float, boxes: dict[str, Array]) -> Record:
    """`zoom` is the size of `picture` over that which the coordinates are for. Outside the picture, a crop is black."""
    square = (np.append(corner, corner + side) * zoom).round().astype(int)
    inside = square.clip(0, picture.size * 2)
    left, top, right, bottom = ((inside - np.tile(square[:2], 2)) * _SIDE / (side * zoom)).round().astype(int).tolist()
    crop = Image.new("RGB", (_SIDE, _SIDE))
    crop.paste(picture.resize((max(1, right - left), max(1, bottom - top)), box=tuple(inside.tolist())), (left, top))
    percents = {name: np.append(box[:2] - corner, box[2:] - box[:2]) * 100 / side for name, box in boxes.items()}
    return {
        "url": data_url(crop, _BYTES),
        "boxes": {name: box.clip(0).round().tolist() for name, box in percents.items()},
    }
