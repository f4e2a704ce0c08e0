"""Reading a COCO results file, and checking it against the annotations that it is to be scored on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from hotcoco import mask as rle_ops

from rcnn_cli.data.checks.boxes import BOX_FORMAT, CORNERS, format_mistake
from rcnn_cli.data.checks.findings import Findings, Level
from rcnn_cli.data.dataset import TEXT, Array, Dataset, Id, match_classes
from rcnn_cli.data.file_names import match_names
from rcnn_cli.data.formats.coco import WrittenBox, boxes_of, look_up, normalised_id
from rcnn_cli.data.formats.coco_results import Results
from rcnn_cli.data.formats.keypoints import parse_keypoints
from rcnn_cli.data.segmentation import UNREADABLE, Polygons, Rle, as_rle, fits, parse_mask
from rcnn_cli.files.read import read_json

_SAMPLE = 200  # this many of the highest-scoring detections are used to guess the box format
_NO_MASK = (b"", b"null", b"[]", b"{}", b'""')


class _Row(msgspec.Struct, gc=False):
    score: float
    image_id: Id | None = None
    category_id: Id | None = None
    bbox: WrittenBox = None
    segmentation: msgspec.Raw = msgspec.Raw()
    keypoints: msgspec.Raw = msgspec.Raw()
    file_name: Any = None
    name: Any = None  # of the class, from `rcnn predict`
    category_name: Any = None
    frame: Any = None  # the page of its file, from `rcnn predict`


class ResultsFile:
    """A parsed COCO results file.

    Tools number images and classes in their own ways, so a detection is matched by its file name and class name where
    it has them, and by its ids otherwise.
    """

    def __init__(self, path: Path) -> None:
        kind = "a COCO results file, which is a list of {image_id, category_id, bbox, score}"
        self.name = str(path)
        self.rows = read_json(path, list[_Row], kind)
        self.has_masks = any(len(row.segmentation) > 4 or bytes(row.segmentation) not in _NO_MASK for row in self.rows)
        self.has_keypoints = any(len(row.keypoints) > 4 for row in self.rows)

    def on(self, dataset: Dataset, findings: Findings, with_masks: bool) -> Results:
        """Return the detections that can be scored on `dataset`, with its image indices and labels."""
        boxes = boxes_of([row.bbox for row in self.rows])
        results = Results(
            images=self._images(dataset, findings),
            labels=self._labels(dataset, findings),
            boxes_xywh=boxes,
            scores=np.array([row.score for row in self.rows], np.float64),
            areas=boxes[:, 2] * boxes[:, 3],
            masks=np.zeros(len(boxes), TEXT),
            keypoints=self._keypoints(len(dataset.skeleton.names), findings),
        )
        has_box = np.isfinite(boxes).all(1)
        if results.keypoints.size:  # as pycocotools does, a detection with no box gets that around its points
            points = results.keypoints[(lacks_box := ~has_box & results.keypoints.any((1, 2))), :, :2]
            boxes[lacks_box] = np.hstack([points.min(1), np.ptp(points, axis=1)])
            results.areas[:] = boxes[:, 2] * boxes[:, 3]
        if self.has_masks and dataset.images.sizes.all() and (with_masks or not has_box.all()):
            self._add_masks(results, dataset, findings)
        is_listed = results.images >= 0
        broken = np.flatnonzero(is_listed & ~(np.isfinite(boxes).all(1) & np.isfinite(results.scores))) + 1
        what = "without a finite `score` and four numbers in `bbox`, by place in the list"
        findings.group("error", self.name, broken, "detection", what, "Correct or remove them.")
        if not findings.errors and (mistake := _format_mistake(results[is_listed & has_box], dataset)):
            findings.add("error", self.name, f"{mistake} {BOX_FORMAT}")
        if self.rows and all(isinstance(row.file_name, str) and isinstance(row.name, str) for row in self.rows):
            message = f"`rcnn predict` left out the scores under {results.scores.min():.2f}, which can lower AP."
            findings.add("note", self.name, message)
        is_later_page = np.array([bool(row.frame and row.file_name and row.name) for row in self.rows], bool)
        paged, what = self._values("file_name", is_later_page), "with detections on later pages"
        findings.group("note", self.name, paged, "image", what, "Only the first page is annotated, and scored.")
        return results[is_listed & (results.labels > 0) & ~is_later_page]

    def _images(self, dataset: Dataset, findings: Findings) -> Array:
        """Each detection's row in `dataset.images`, or -1."""
        ids, names = dataset.images.own_ids(), dataset.images.names.tolist()
        places = {normalised_id(id): place for place, id in enumerate(ids)}
        # A text id that the file lacks is a name, with or without its extension.
        by_stem = {name: rows[0] for name, rows in _by_stem(names).items() if len(rows) == 1}
        images = look_up([row.image_id for row in self.rows], {**by_stem, **places})
        is_named = np.array([isinstance(row.file_name, str) and row.file_name != "" for row in self.rows], bool)
        is_named &= any(names)
        files = [self.rows[place].file_name for place in np.flatnonzero(is_named).tolist()]
        images[is_named] = self._named_images(files, dataset, findings)
        unknown = self._values("image_id", ~is_named & (images < 0))
        fix = "Give the annotation file that these detections were made for."
        findings.group("error", self.name, unknown, "`image_id` value", f"that {dataset.source} does not list", fix)
        counts = Counter(map(normalised_id, ids)) if len(dataset.files) > 1 else Counter()
        shared = [id for id in self._values("image_id", ~is_named & (images >= 0)) if counts[normalised_id(id)] > 1]
        fix = "Give each detection its `file_name`, or score one file at a time."
        findings.group("error", self.name, shared, "`image_id` value", f"in several of {dataset.source}", fix)
        return images

    def _named_images(self, files: Sequence[str], dataset: Dataset, findings: Findings) -> list[int]:
        images = match_names(dict.fromkeys(files), dataset.images.names.tolist())
        owners = Counter(image for some in images.values() for image in some)
        unclear = [file for file, some in images.items() if len(some) > 1 or any(owners[image] > 1 for image in some)]
        fix = "Detect in this split's images alone, name them with their folders, or run `rcnn eval` on the model."
        findings.group("error", self.name, unclear, "image", f"with no single namesake in {dataset.source}", fix)
        unlisted = [file for file, some in images.items() if not some]
        level: Level = "note" if owners else "error"
        findings.group(level, self.name, unlisted, "image", f"that {dataset.source} does not list", "Not scored.")
        return [next(iter(images[file]), -1) for file in files]

    def _labels(self, dataset: Dataset, findings: Findings) -> Array:
        """Each detection's label, or -1."""
        by_name = {name: label for label, name in enumerate(dataset.classes, 1)}
        by_id = {normalised_id(id): by_name[name] for id, name in dataset.categories}
        labels = look_up([row.category_id for row in self.rows], by_id)
        names = [row.name or row.category_name for row in self.rows]
        spellings = match_classes(list({name for name in names if isinstance(name, str)}), dataset.classes)
        by_name = {name: by_name[known] for name, known in spellings.items()}
        # A `name` that matches no class may not be a class name at all, unless the row also has a `file_name`.
        is_named = np.array(
            [isinstance(name, str) and (name in by_name or bool(row.file_name)) for name, row in zip(names, self.rows)],
            bool,
        )
        labels[is_named] = [by_name.get(names[place], -1) for place in np.flatnonzero(is_named).tolist()]
        level: Level = "warning" if (labels > 0).any() else "error"
        unknown = list(dict.fromkeys(names[place] for place in np.flatnonzero(is_named & (labels < 0))))
        findings.group(level, self.name, unknown, "class", f"that {dataset.source} does not name", "Not scored.")
        unlisted = self._values("category_id", ~is_named & (labels < 0))
        what, outcome = f"that {dataset.source} does not list", "Those detections are not scored."
        findings.group("warning", self.name, unlisted, "`category_id` value", what, outcome)
        if len(dataset.files) > 1 and not is_named.all():
            findings.add("error", self.name, "to be scored on several files, each detection needs its class's `name`.")
        return labels

    def _keypoints(self, count: int, findings: Findings) -> Array:
        """A detection with none, as of a class that has none, gets zeros."""
        points, unfit = np.zeros((len(self.rows), count, 3)), []
        for place, row in enumerate(self.rows if count else ()):
            if (numbers := parse_keypoints(row.keypoints)) is None or len(numbers) % 3 or len(numbers) > 3 * count:
                unfit.append(place + 1)
            else:
                points[place, : len(numbers) // 3] = np.reshape(numbers, (-1, 3))
        what = f"whose `keypoints` are not three numbers for each of {count} points, by place in the list"
        findings.group("error", self.name, unfit, "detection", what, "Correct or remove them.")
        return points

    def _values(self, field: str, marked: Array) -> list[Id]:
        return list(dict.fromkeys(getattr(self.rows[place], field) for place in np.flatnonzero(marked)))

    def _add_masks(self, results: Results, dataset: Dataset, findings: Findings) -> None:
        image_sizes = dataset.images.mask_sizes.tolist()
        unfit, empty, fractions = [], [], 0
        for place in np.flatnonzero(results.images >= 0).tolist():
            width, height = image_size = image_sizes[results.images[place]]
            mask = _mask_of(self.rows[place])
            if mask == []:
                empty.append(place + 1)
                mask = Rle((height, width), [height * width])
            if mask is None or not fits(mask, image_size):
                unfit.append(place + 1)
                continue
            fractions += not isinstance(mask, Rle) and max(map(max, mask)) <= 1.01
            rle = as_rle(mask, *image_size)
            results.masks[place] = rle["counts"].decode()
            if not self.rows[place].bbox:
                results.boxes_xywh[place] = rle_ops.toBbox(rle)
                results.areas[place] = rle_ops.area(rle)
        if 2 * fractions > (results.images >= 0).sum() - len(empty):
            findings.add(
                "error", self.name, "its `segmentation`s are in fractions of the picture. Give them in pixels."
            )
        what = "whose `segmentation` does not fit its image, by place in the list"
        findings.group("error", self.name, unfit, "detection", what, "Correct or remove them.")
        what = "with an empty `segmentation`, by place in the list"
        findings.group("note", self.name, empty, "detection", what, "As masks, they match nothing.")


def _mask_of(row: _Row) -> Polygons | Rle | None:
    """Parse a row's mask. Return an empty list if it has none, however that is written, and None if it is malformed."""
    try:
        mask = [] if bytes(row.segmentation) in _NO_MASK else parse_mask(bytes(row.segmentation))
    except UNREADABLE:
        return None
    return [] if isinstance(mask, Rle) and not mask.counts else mask


def _by_stem(names: Sequence[str]) -> dict[Id, list[int]]:
    """Map each file name, with and without its extension, to its image indices.

    Numeric names are skipped, because a number is always taken as an id.
    """
    rows: dict[Id, list[int]] = {}
    for row, name in enumerate(names):
        for spelling in {name, Path(name).stem}:
            if isinstance(normalised_id(spelling), str):
                rows.setdefault(spelling, []).append(row)
    return rows


def _format_mistake(results: Results, dataset: Dataset) -> str | None:
    """Like `format_mistake`, but also use the ground truth: read in the wrong format, even good boxes miss it."""
    if not len(results):
        return None
    surest = results[np.argsort(-results.scores)[:_SAMPLE]]
    first, second = surest.boxes_xywh[:, :2], surest.boxes_xywh[:, 2:]
    as_written, as_corners, as_centres = (
        _hits(replace(surest, boxes_xywh=np.hstack(box)), dataset)
        for box in ((first, second), (first, second - first), (first - second / 2, second))
    )
    if as_corners > 2 * as_written and (results.boxes_xywh[:, 2:] >= results.boxes_xywh[:, :2]).all():
        return CORNERS
    if as_centres > 4 * as_written + 4:
        return "every bbox looks like a centre and a size."
    image_sizes = dataset.images.annotated_sizes[results.images]
    return None if as_written > as_corners else format_mistake(results.boxes_xywh, results.areas, image_sizes)


def _hits(results: Results, dataset: Dataset) -> int:
    """Count the `results` that have an IoU of at least 0.5 with some ground-truth box."""
    hits = 0
    for image, box in zip(results.images.tolist(), results.boxes_xywh):
        if len(objects := dataset.objects_of(image).boxes_xywh):
            hits += int(rle_ops.iou(box[None], objects, [0] * len(objects)).max() >= 0.5)
    return hits
