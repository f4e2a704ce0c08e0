"""All the figures of an evaluation, as `metrics.json` holds them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rcnn_cli.config.schema import Config
from rcnn_cli.config.skeletons import oks_sigmas
from rcnn_cli.data.dataset import Array, Dataset, Ragged
from rcnn_cli.data.formats.coco_results import Results
from rcnn_cli.metrics import coco, difficult, error_analysis, lvis
from rcnn_cli.metrics.coco import Curves, Figures, Task
from rcnn_cli.metrics.crowded import in_pieces
from rcnn_cli.metrics.error_analysis import Cell, Verdicts
from rcnn_cli.metrics.intervals import Resampled, draws_of, resample
from rcnn_cli.metrics.lost_ap import Mistakes, lost_ap, mistakes_of
from rcnn_cli.metrics.overlaps import overlaps
from rcnn_cli.metrics.proposal_recall import proposal_recall
from rcnn_cli.metrics.suspects import Suspects, find_suspects

TASKS: tuple[Task, ...] = ("bbox", "segm", "keypoints")
_POSES = 20  # COCO's limit for keypoints


class Analysis(NamedTuple):
    """What lies behind the figures of one task."""

    results: Results  # those that count, best first
    curves: Curves
    verdicts: Verdicts
    resampled: Resampled
    mistakes: Mistakes | None = None  # not of keypoints
    suspects: Suspects | None = None  # this and the next are of boxes only
    confusion: Sequence[Cell] = ()


class Scores(NamedTuple):
    dataset: Dataset
    results: Results
    figures: Figures
    analyses: Mapping[Task, Analysis] = {}  # none for proposals, or if nothing is annotated


def overall_metrics(figures: Figures) -> Figures:
    """Return only the overall AP and AR figures of each task."""
    tasks = {task: figures[task] for task in (*TASKS, "proposals") if task in figures}
    return {
        task: {name: value for name, value in some.items() if name.startswith(("AP", "AR"))}
        for task, some in tasks.items()
    }


def main_figures(figures: Figures) -> dict[str, float]:
    """Return the few figures that are logged during training, under names such as `bbox AP`."""
    return {
        f"{task} {name}": some[name] or 0
        for task, some in overall_metrics(figures).items()
        for name in ("AP", "AP50", "AR1000")
        if name in some
    }


def primary_metric(figures: Figures) -> float:
    """The one figure by which two models are compared."""
    if "proposals" in figures:
        return float(figures["proposals"]["AR1000"] or 0)
    tasks = [figures[task]["AP"] or 0 for task in TASKS if task in figures]
    return float(sum(tasks) / len(tasks))


def score_detections(
    dataset: Dataset,
    results: Results,
    limit: int,
    with_masks: bool,
    official: bool = False,
    threshold: float | None = None,
    sigmas: Sequence[float] = (),
) -> Scores:
    """Compute all the metrics of `results` on `dataset`, with pycocotools' AP and AR if `official`.

    `limit` is the most detections that count per image and class, which COCO sets at 100. Precision and recall are
    taken at the score `threshold` or, if that is None, where F1 is highest. Keypoints are scored if `dataset` has any,
    with `sigmas` or else the usual ones.
    """
    figures: Figures = {"images": len(dataset.images), "rules": "LVIS" if dataset.images.is_federated.any() else "COCO"}
    if not len(dataset.objects):
        return Scores(dataset, results, figures)
    dataset = difficult.with_difficult_as_crowds(dataset)
    limit = lvis.detection_limit(dataset, limit)
    counts = (_class_ranks(dataset, results) < limit) & lvis.is_judged(dataset, results, limit)
    found = results[counts]
    found = found[np.lexsort((coco.image_ids(dataset)[found.images], -found.scores))]  # as the scorer ranks them
    truth = difficult.with_spare_copies(lvis.with_ignore_regions(dataset), found)
    tasks: list[Task] = ["bbox", "segm"] if with_masks else ["bbox"]
    analyses = {}
    for task in tasks:
        figures[task], analyses[task] = _task(coco.scored_objects(truth, task), found, task, limit, official, threshold)
    if names := dataset.skeleton.names:
        most = _POSES if dataset.without_crowds().object_counts().max() <= _POSES else limit
        best = found[_class_ranks(dataset, found) < min(most, limit)]
        rules = most, official, threshold, oks_sigmas(sigmas, names)
        figures["keypoints"], analyses["keypoints"] = _task(truth, best, "keypoints", *rules)
        figures["keypoints"]["sigmas"] = list(rules[-1])
    boxes = analyses["bbox"]
    cells = error_analysis.confusion(dataset, found[boxes.verdicts.true_positive | boxes.verdicts.false_positive])
    figures["bbox"]["confusion"] = error_analysis.confusion_figures(dataset.classes, cells)
    verdicts = boxes.verdicts._replace(missed=boxes.verdicts.missed[: len(dataset.objects)])
    return Scores(dataset, results, figures, analyses | {"bbox": boxes._replace(verdicts=verdicts, confusion=cells)})


def _class_ranks(dataset: Dataset, results: Results) -> Array:
    return results.ranks(results.images * (len(dataset.classes) + 1) + results.labels)


def _task(
    dataset: Dataset,
    results: Results,
    task: Task,
    limit: int,
    official: bool,
    threshold: float | None,
    sigmas: Sequence[float] = (),
) -> tuple[Figures, Analysis]:
    pieces = None if task == "keypoints" else in_pieces(dataset, results, task)
    scorer = coco.evaluator(*(pieces or (dataset, results)), task, limit, sigmas)
    curves = coco.curves_of(scorer)
    if official:
        curves = coco.official_curves(dataset, results, task, limit, sigmas)
    elif pieces:  # AR1 and AR10 take the best detections of a whole image, so they cannot be computed in pieces
        few = coco.curves_of(coco.evaluator(dataset, results[_class_ranks(dataset, results) < 10], task, limit))
        curves = curves._replace(recall=np.concatenate([few.recall[..., :2], curves.recall[..., 2:]], -1))
    matches = [coco.matches(scorer, len(results), iou) for iou in scorer.params.iou_thrs]
    if task == "keypoints":  # an object with no labelled point is not one to find
        is_crowd = dataset.objects.is_crowd | ~dataset.objects.keypoints[..., 2].any(1)
        dataset = replace(dataset, objects=replace(dataset.objects, is_crowd=is_crowd))
    verdicts = error_analysis.classify_detections(matches[0], dataset, results, threshold)
    analysis = Analysis(results, curves, verdicts, resample(dataset, results, matches, draws_of(len(dataset.images))))
    if task == "keypoints":  # the kinds of mistake are those of boxes and masks
        return _figures(dataset, analysis, {}, [{}] * len(dataset.classes)), analysis
    near = overlaps(dataset, results, task)
    mistakes = mistakes_of(dataset, matches[0], near)
    suspects = find_suspects(dataset, results, near) if task == "bbox" else None
    figures = _figures(dataset, analysis, *lost_ap(dataset, results, matches[0], mistakes))
    return figures, analysis._replace(mistakes=mistakes, suspects=suspects)


def _figures(dataset: Dataset, analysis: Analysis, lost: Figures, lost_by_class: list[Figures]) -> Figures:
    def with_interval(row: int, figures: Figures) -> Figures:
        return figures | {"interval": analysis.resampled.ap_interval(row, figures["AP"])}

    curves, verdicts, listed = analysis.curves, analysis.verdicts, {name for _, name in dataset.categories}
    rows = enumerate(zip(dataset.classes, verdicts.of_classes(dataset, analysis.results)))
    per_class: Figures = {
        name: with_interval(row, curves.of_class(row + 1)) | counts | {"lost": lost_by_class[row]}
        for row, (name, counts) in rows
        if name in listed
    }
    return {
        **with_interval(-1, curves.figures()),
        **lvis.by_frequency(dataset, per_class),
        "per_class": per_class,
        "threshold": verdicts.threshold,
        "best_threshold": verdicts.best_threshold,
        "lost": lost,
    }


def as_proposals(dataset: Dataset, results: Results) -> Ragged:
    """An RPN's `results`, which are sorted by image, as a row of corners for each image."""
    boxes = dataset.images.corners(results.boxes_xywh, results.images)
    return Ragged.of(boxes.astype(np.float32), np.bincount(results.images, minlength=len(dataset.images)))


def score_proposals(dataset: Dataset, results: Results, offset: int) -> Scores:
    dataset = difficult.with_difficult_as_crowds(dataset)
    figures = {
        "images": len(dataset.images),
        "proposals": proposal_recall(dataset, as_proposals(dataset, results), offset),
    }
    return Scores(dataset, results, figures)


def unmet_expectations(figures: Figures, name: str, config: Config) -> list[str]:
    """The rows of `EXPECTED_RESULTS` for the data set `name` that `figures` do not meet."""
    unmet = []
    for dataset, task, metric, value in config.EXPECTED_RESULTS:
        if dataset != name:
            continue
        if isinstance(value, tuple):
            expected = value[0]
            tolerance = value[1] * config.EXPECTED_RESULTS_SIGMA_TOL
        else:
            expected = value
            tolerance = config.EXPECTED_RESULTS_ATOL + config.EXPECTED_RESULTS_RTOL * abs(value)
        ours = {"box": "bbox", "mask": "segm", "keypoint": "keypoints", "box_proposal": "proposals"}.get(task, task)
        actual = figures.get(ours, {}).get(metric.replace("@", ""))
        if not isinstance(actual, float) or abs(actual - expected) > tolerance:
            got = f"{actual:.4f}" if isinstance(actual, float) else "not among the scores"
            unmet.append(
                f"EXPECTED_RESULTS: {task} {metric} on {dataset} should be {expected} within {tolerance:.4f}, "
                f"and is {got}."
            )
    return unmet
