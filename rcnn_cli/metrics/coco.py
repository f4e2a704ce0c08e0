"""COCO's average precision and recall."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import hotcoco
import numpy as np

from rcnn_cli.data.dataset import Array, Dataset
from rcnn_cli.data.formats.coco import sort_key
from rcnn_cli.data.formats.coco_results import Results
from rcnn_cli.data.segmentation import as_rle, parse_mask
from rcnn_cli.metrics.difficult import areas_and_crowds

Task = Literal["bbox", "segm", "keypoints"]
Figures = dict[str, Any]
_SIZES = {"all": [0, 1e10], "small": [0, 32**2], "medium": [32**2, 96**2], "large": [96**2, 1e10]}  # by area


class Curves(NamedTuple):
    """Precision and recall in pycocotools' layout, with -1 where there is no ground truth.

    Classes are in label order.
    """

    precision: Array  # [IoU thresholds, recall points, classes, size ranges, detection limits]
    recall: Array  # [IoU thresholds, classes, size ranges, detection limits]

    def figures(self) -> Figures:
        precision = self.precision[..., -1]
        recall = self.recall
        return {
            "AP": _mean(precision[..., 0]),
            "AP50": _mean(precision[0, ..., 0]),
            "AP75": _mean(precision[5, ..., 0]),
            **{f"AP{size}": _mean(precision[..., place]) for place, size in enumerate("sml", 1)},
            **{f"AR{limit}": _mean(recall[:, :, 0, place]) for place, limit in enumerate((1, 10, 100))},
            **{f"AR{size}": _mean(recall[:, :, place, -1]) for place, size in enumerate("sml", 1)},
        }

    def of_class(self, label: int) -> Figures:
        precision = self.precision[:, :, label - 1, 0, -1]
        return {"AP": _mean(precision), "AP50": _mean(precision[0])}


class DetectionMatches(NamedTuple):
    """What became of each detection at one IoU threshold."""

    counted: Array  # False for one that is ignored
    objects: Array  # the row of the object that it matched, or -1


def _mean(values: Array) -> float | None:
    defined = values[values > -1]
    return float(defined.mean()) if defined.size else None


def scored_objects(dataset: Dataset, task: Task) -> Dataset:
    return dataset.with_objects(dataset.objects.masks.lengths > 0) if task == "segm" else dataset


def evaluator(
    dataset: Dataset, results: Results, task: Task, limit: int, sigmas: Sequence[float] = ()
) -> hotcoco.COCOeval:
    """Build a hotcoco evaluator for `results` on `dataset`. Keypoints need their `sigmas`.

    All ids are renumbered from 1, since the file's own may be 0, repeated or text, which the evaluators get wrong.
    """
    if task == "keypoints":
        truth, found = map(hotcoco.COCO, _as_files(dataset, results, task))
        return _with_rules(hotcoco.COCOeval(truth, found, task), limit, sigmas)
    objects = dataset.objects
    ids = image_ids(dataset)
    areas, is_crowd = areas_and_crowds(objects)
    truth = hotcoco.COCO.from_arrays(
        *_listings(dataset),
        ids[objects.images],
        objects.labels,
        objects.boxes_xywh,
        area=areas,
        iscrowd=is_crowd,
        segmentation=list(true_masks(dataset)) if task == "segm" else None,
    )
    rows = np.column_stack([ids[results.images], results.boxes_xywh, results.scores, results.labels])
    found = truth.load_res(
        rows, segmentation=list(results.rles(dataset.images.annotated_sizes)) if task == "segm" else None
    )
    if results.masks.any():
        found.update_anns(ids=np.arange(len(results)) + 1, area=results.areas)
    return _with_rules(hotcoco.COCOeval(truth, found, task), limit, sigmas)


def _with_rules[T](scorer: T, limit: int, sigmas: Sequence[float]) -> T:
    """Keypoints get all the sizes and limits that boxes have, of which COCO reports some."""
    rules: Any = scorer.params  # type: ignore[attr-defined]
    rules.maxDets = [1, min(10, limit), limit]
    if sigmas:
        rules.kpt_oks_sigmas = np.array(sigmas)
        rules.areaRng, rules.areaRngLbl = list(_SIZES.values()), list(_SIZES)
    return scorer


def curves_of(scorer: hotcoco.COCOeval) -> Curves:
    """Run `scorer` and return its curves.

    Precision is computed only for the largest detection limit, because it takes nearly all of the memory per class.
    """
    scorer.evaluate()
    recall_points, scorer.params.rec_thrs = scorer.params.rec_thrs, [0.0]
    recall = _accumulated(scorer).recall
    scorer.params.rec_thrs, scorer.params.max_dets = recall_points, scorer.params.max_dets[-1:]
    return Curves(_accumulated(scorer).precision, recall)


def matches(scorer: hotcoco.COCOeval, count: int, iou: float = 0.5) -> DetectionMatches:
    """Return what became of each of the `count` detections that `scorer` has evaluated, at the threshold `iou`."""
    matching = scorer.image_diagnostics(iou_thr=iou, score_thr=float("inf"))
    counted, objects = np.zeros(count, bool), np.full(count, -1, np.int32)
    counted[np.fromiter(matching["dt_status"], np.int64) - 1] = True
    pairs = matching["dt_match"]
    objects[np.fromiter(pairs, np.int64) - 1] = np.fromiter(pairs.values(), np.int64) - 1
    return DetectionMatches(counted, objects)


def _accumulated(scorer: Any) -> Curves:
    scorer.accumulate()
    arrays = scorer.eval
    return Curves(arrays["precision"], arrays["recall"])


def official_curves(dataset: Dataset, results: Results, task: Task, limit: int, sigmas: Sequence[float] = ()) -> Curves:
    """Compute the same curves with pycocotools, the implementation that papers cite."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def index(file: dict[str, Any]) -> COCO:
        coco: Any = COCO()
        coco.dataset = file
        coco.createIndex()
        return coco  # type: ignore[no-any-return]

    with contextlib.redirect_stdout(io.StringIO()):
        truth, found = map(index, _as_files(dataset, results, task))
        scorer = _with_rules(COCOeval(truth, found, task), limit, sigmas)
        scorer.evaluate()
        return _accumulated(scorer)


def _as_files(dataset: Dataset, results: Results, task: Task) -> list[dict[str, Any]]:
    """The content of two COCO files: the annotations, and the detections."""
    objects = dataset.objects
    truth, found = (
        {
            "image_id": image_ids(dataset)[table.images].tolist(),
            "category_id": table.labels.tolist(),
            "bbox": table.boxes_xywh.tolist(),
            "area": table.areas.tolist(),
            "keypoints": table.keypoints.reshape(len(table), 3 * table.keypoints.shape[1]).tolist(),
            "num_keypoints": (table.keypoints[..., 2] > 0).sum(1).tolist(),
        }
        for table in (objects, results)
    )
    truth["area"], truth["iscrowd"] = (column.tolist() for column in areas_and_crowds(objects))
    found["score"] = results.scores.tolist()
    if task == "segm":
        truth["segmentation"] = true_masks(dataset)
        found["segmentation"] = results.rles(dataset.images.annotated_sizes)
    images, categories = _listings(dataset)
    rows = ([{"id": id, **dict(zip(it, row))} for id, row in enumerate(zip(*it.values()), 1)] for it in (truth, found))
    return [{"images": images, "categories": categories, "annotations": each} for each in rows]


def image_ids(dataset: Dataset) -> Array:
    """Number the images from 1 in the order of their original ids, which pycocotools uses to break ties in score."""
    keys = [sort_key(id) for id in dataset.images.own_ids()]
    return np.argsort(sorted(range(len(keys)), key=keys.__getitem__)) + 1


def _listings(dataset: Dataset) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    image_sizes = dataset.images.mask_sizes.tolist()
    images = [
        {"id": id, "width": width, "height": height}
        for id, (width, height) in zip(image_ids(dataset).tolist(), image_sizes)
    ]
    return images, [{"id": label, "name": str(label)} for label in range(1, len(dataset.classes) + 1)]


def true_masks(dataset: Dataset) -> list[dict[str, Any]]:
    objects = dataset.objects
    image_sizes = dataset.images.mask_sizes.tolist()
    return [
        as_rle(parse_mask(objects.masks.row(row)), *image_sizes[image])
        for row, image in enumerate(objects.images.tolist())
    ]
