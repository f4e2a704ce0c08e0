"""Whole images for a page, with their labels or their detections drawn over them by the browser."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image
from rich.cells import cell_len

from rcnn_cli.data.dataset import THUMBNAIL, Array, Dataset, Objects
from rcnn_cli.data.file_names import without_local_folders
from rcnn_cli.data.formats.coco_results import SURE_POINT, Results
from rcnn_cli.data.splits.near_duplicates import resembles, source_names
from rcnn_cli.metrics.summary import Analysis
from rcnn_cli.report.drawing import place_labels
from rcnn_cli.report.embedded_images import data_url, picture_of

Record = dict[str, Any]
_SHOWN, _CANDIDATES = 8, 80
_SIDE = 560  # in the units that boxes and text are laid out in
_PIXELS, _BYTES = 1120, 150_000  # of the picture itself, which can be enlarged to the page's width
_MOST_BOXES, _MOST_POSES = 400, 40
_LETTER, _LINE = 6.7, 13  # the size of the page's monospaced text
_SMALLEST_BOX = 5  # a smaller mistake gets a ring around it


def counts_by_image(dataset: Dataset, analysis: Analysis) -> tuple[Array, Array, Array]:
    """Return each image's numbers of right detections, false ones and missed objects."""
    verdicts, found, count = analysis.verdicts, analysis.results.images, len(dataset.images)
    return (
        np.bincount(found[verdicts.true_positive], minlength=count),
        np.bincount(found[verdicts.false_positive], minlength=count),
        np.bincount(dataset.objects.images[verdicts.missed], minlength=count),
    )


def badness(dataset: Dataset, analysis: Analysis) -> Array:
    """One less each image's F1, so that a crowd does not count against it.

    Two right detections are added to each, or the worst would be those whose only object was missed.
    """
    right, wrong, missed = counts_by_image(dataset, analysis)
    return np.asarray((wrong + missed) / (wrong + missed + 2 * (right + 2)))


def scenes(models: Sequence[tuple[Dataset, Analysis]], interest: Array) -> list[Record]:
    """Return the few images of most `interest`, each with a panel of its labels and one for each model's detections.

    The `models` have the same images and objects, but each may number the classes in its own way.
    """
    dataset = models[0][0]
    ranked = np.argsort(-interest, kind="stable")
    ranked = ranked[((interest > 0) & dataset.images.sizes.all(1))[ranked]][:_CANDIDATES]
    return [_scene(models, *each) for each in islice(_unalike(dataset, ranked), _SHOWN)]


def _unalike(dataset: Dataset, ranked: Array) -> Iterator[tuple[int, Image.Image | None]]:
    """Yield each image with its picture, unless it is a copy of an earlier one or looks much the same."""
    images, names, thumbnails = dataset.images, set[str](), list[Array]()
    for image, name in zip(ranked.tolist(), source_names(images[ranked])):
        if name and name in names:
            continue
        if picture := picture_of(images, image, _PIXELS * images.sizes[image].min() / images.sizes[image].max()):
            thumbnail = np.asarray(picture.resize(THUMBNAIL[:2], Image.Resampling.BOX))
            if resembles(thumbnail, thumbnails):
                continue
            thumbnails.append(thumbnail)
            picture.thumbnail((_PIXELS, _PIXELS))
        names.add(name)
        yield image, picture


def _scene(models: Sequence[tuple[Dataset, Analysis]], image: int, picture: Image.Image | None) -> Record:
    images, objects = models[0][0].images, models[0][0].objects
    size = (images.sizes[image] * _SIDE / images.sizes[image].max()).round().clip(min=1)

    def panel(dataset: Dataset, table: Objects | Results, shown: Array, is_bad: Array) -> list[Record]:
        rows = np.flatnonzero((table.images == image) & shown)
        rows = rows[np.argsort(~is_bad[rows], kind="stable")][:_MOST_BOXES]  # mistakes have first call on the room
        scores = [f" {score:.2f}" for score in table.scores[rows]] if isinstance(table, Results) else [""] * len(rows)
        names = [dataset.classes[label - 1] for label in table.labels[rows]]
        zoom = size / images.annotated_sizes[image]
        marks = _marks(table.boxes_xywh[rows] * np.tile(zoom, 2), names, scores, is_bad[rows], size)
        for place, (mark, points) in enumerate(zip(marks, table.keypoints[rows])):
            mark |= _pose(
                points[:, :2] * zoom, (points[:, 2] >= SURE_POINT) & (place < _MOST_POSES), dataset.skeleton.lines
            )
        return marks[::-1]  # and are drawn last, on top

    missed = np.any([analysis.verdicts.missed for _, analysis in models], 0)
    return {
        "name": without_local_folders(images.names[image]),
        "size": size.astype(int).tolist(),
        "url": picture and data_url(picture, _BYTES),
        "truth": panel(models[0][0], objects, ~objects.is_crowd, missed),
        "found": [
            panel(data, it.results, it.verdicts.true_positive | it.verdicts.false_positive, it.verdicts.false_positive)
            for data, it in models
        ],
        "counts": [[int(count[image]) for count in counts_by_image(*model)] for model in models],
    }


def _marks(boxes_xywh: Array, names: list[str], scores: list[str], is_bad: Array, size: Array) -> list[Record]:
    """Among many boxes only the mistakes are named, and only where a name covers no other."""
    texts = [(name if len(name) <= 24 else f"{name[:23]}…") + score for name, score in zip(names, scores)]
    named = len(texts) if len(texts) <= 12 else int(is_bad.sum())
    corners = np.hstack([boxes_xywh[:, :2], boxes_xywh[:, :2] + boxes_xywh[:, 2:]])
    places = place_labels(corners[:named], [_LETTER * cell_len(text) + 4 for text in texts], _LINE, size.tolist())
    return [
        {
            "box": [*box[:2].round(1).tolist(), *box[2:].clip(min=0.1).round(1).tolist()],
            "title": name + score,
            "text": text,
            "place": place and [round(place[0] + 2, 1), round(place[1] + _LINE - 3, 1)],
            "is_bad": bool(bad),
            "has_ring": bool(bad and box[2:].max() < _SMALLEST_BOX),
        }
        for box, name, score, text, place, bad in zip(
            boxes_xywh, names, scores, texts, places + [None] * (len(texts) - named), is_bad
        )
    ]


def _pose(points: Array, shown: Array, lines: Sequence[tuple[int, int]]) -> Record:
    """An object's keypoints and the lines between them, as SVG paths."""
    places = [f"{x:.0f} {y:.0f}" for x, y in points.tolist()]
    return {
        "points": "".join(f"M{place}h0" for place, is_shown in zip(places, shown) if is_shown),
        "limbs": "".join(f"M{places[start]}L{places[end]}" for start, end in lines if shown[start] and shown[end]),
    }
