"""Scoring a file of detections, which needs neither a model nor the pictures."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from rcnn_cli.config.building import Request
from rcnn_cli.config.schema import Config
from rcnn_cli.data.box_checks import check_boxes, for_scoring, warn_of_detection_limit
from rcnn_cli.data.coco import read_coco
from rcnn_cli.data.dataset import Dataset, union
from rcnn_cli.data.findings import Findings
from rcnn_cli.data.image_checks import with_pictures_at_hand
from rcnn_cli.data.masks import check_masks
from rcnn_cli.data.results import Results
from rcnn_cli.data.results_file import ResultsFile
from rcnn_cli.data.sources import Role, source_of
from rcnn_cli.data.splits import ScoredSet, data_and_split, scored_sets
from rcnn_cli.data.stored_split import SPLIT, read_split
from rcnn_cli.engine.run_split import split_of_run
from rcnn_cli.engine.scoring_options import ScoringOptions
from rcnn_cli.explain.report import write_report
from rcnn_cli.messages import InputError, counted, log
from rcnn_cli.metrics.coco import Figures
from rcnn_cli.metrics.lvis import detection_limit
from rcnn_cli.metrics.scoring import score_detections


def score_file(path: Path, request: Request, options: ScoringOptions, folder: Path) -> Figures:
    config, findings = request.build(), Findings()
    if not (options.data or config.TEST.DATASETS or config.TRAIN.DATASETS):
        raise InputError("Give the annotations to score against with --data.")
    file = ResultsFile(path)
    own = split_of_run(options.run, options.data, request.typed)
    if own is None and (path.parent / SPLIT).is_file() and (path.parent / ".rcnn-files").is_file():
        own = read_split(path.parent)  # `rcnn eval` leaves it beside its detections
    sets = scored_sets(config, options.data, request.typed, own, findings, partial(_read, file.has_masks))
    whole, dataset = (union([getattr(each, part) for each in sets]) for part in ("whole", "dataset"))
    with_masks = file.has_masks and bool(dataset.images.sizes.all() and dataset.objects.masks.lengths.any())
    if file.has_masks and not with_masks:
        findings.add("note", dataset.source, "it lacks masks or image sizes, so only the detections' boxes are scored.")
    results = file.on(whole, findings, with_masks)
    if sets[0].split:
        results = _of_held_out(results, sets[0], file.name, findings)
    dataset = for_scoring(dataset, findings)
    limit = detection_limit(dataset, config.TEST.DETECTIONS_PER_IM)
    warn_of_detection_limit(dataset, limit, findings)
    findings.report()
    log.info(f"Scoring {counted(len(dataset.images), 'image')} of {dataset.source}.")
    scores = score_detections(dataset, results, limit, with_masks, options.official, options.threshold)
    scored = {"model": path.name} | data_and_split(dataset, held_out=sets[0].split is not None)
    scores.figures.update(images_per_second=None, scored=scored)
    write_report(folder, scores)
    return scores.figures


def _read(with_masks: bool, config: Config, role: Role, index: int, findings: Findings) -> Dataset:
    source = source_of((config.TRAIN if role == "TRAIN" else config.TEST).DATASETS[index], config, role)
    dataset = check_boxes(read_coco(source.annotations, findings, with_masks), findings)
    if with_masks and dataset.images.sizes.all():
        of_masks = Findings()
        dataset = check_masks(dataset, of_masks)
        findings.found += [] if of_masks.errors else of_masks.found  # with no masks at all, the boxes are still scored
    # The report shows the pictures, and a split depends on them.
    return with_pictures_at_hand(dataset, source, config.EXIF, decode=role == "TRAIN")


def _of_held_out(results: Results, held: ScoredSet, name: str, findings: Findings) -> Results:
    """`results` on the whole data, as results on its held-out images."""
    whole, part = held.whole.images, held.dataset.images
    places = {image: row for row, image in enumerate(zip(part.ids.tolist(), part.names.tolist()))}
    rows = np.array([places.get(image, -1) for image in zip(whole.ids.tolist(), whole.names.tolist())], np.int64)
    others = np.setdiff1d(results.images, np.flatnonzero(rows >= 0))
    what = f"with detections that the held-out part of {held.whole.source} lacks"
    if len(others) and not np.isin(np.flatnonzero(rows >= 0), results.images).mean() > 0.5:
        fix = "They seem to be of another split. Name the run that made them, or give a json to score all of it."
        findings.group(
            "error" if len(others) <= 2 * len(part) else "warning", name, whole.names[others], "image", what, fix
        )
    else:
        findings.group(
            "note", name, whole.names[others], "image", what, "Not scored. A json given to --data is scored whole."
        )
    results = replace(results, images=rows[results.images])
    return results[results.images >= 0]
