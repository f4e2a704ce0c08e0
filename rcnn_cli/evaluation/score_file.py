"""Scoring a file of detections, which needs neither a model nor the images."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from rcnn_cli.config.merge import Request
from rcnn_cli.config.schema import Config
from rcnn_cli.data.checks.boxes import check_boxes, for_scoring, scoring_limit, warn_of_detection_limit
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.checks.images import check_images, with_images_at_hand
from rcnn_cli.data.checks.masks import check_masks
from rcnn_cli.data.dataset import Dataset, union
from rcnn_cli.data.formats.any_format import as_dataset, read_records
from rcnn_cli.data.formats.coco_results_reader import ResultsFile
from rcnn_cli.data.formats.keypoints import parse_keypoints, with_keypoints
from rcnn_cli.data.sources.locate import Role, source_of
from rcnn_cli.data.sources.parts import parse_part
from rcnn_cli.data.splits.of_run import split_of_run
from rcnn_cli.data.splits.scored_sets import data_and_split, held_out_results, sets_of_split
from rcnn_cli.data.splits.split_file import read_split
from rcnn_cli.evaluation.options import ScoringOptions
from rcnn_cli.messages import InputError, counted, log
from rcnn_cli.metrics.lvis import detection_limit
from rcnn_cli.metrics.summary import Scores, score_detections
from rcnn_cli.report.html import METRICS, REPORT, write_report
from rcnn_cli.report.suspects_csv import SUSPECTS, write_suspects

WRITTEN_FOR_A_FILE = (METRICS, REPORT, SUSPECTS)


def score_file(path: Path, request: Request, options: ScoringOptions, folder: Path) -> Scores:
    config, findings = request.build(), Findings()
    if not (options.data or config.TEST.DATASETS or config.TRAIN.DATASETS):
        raise InputError("Give the annotations to score against with --data.")
    file = ResultsFile(path)
    run_split = split_of_run(options.run, options.data, request.cli_overrides)
    with suppress(InputError):
        run_split = run_split or read_split(path.parent)  # `rcnn eval` leaves it beside its detections
    sets = sets_of_split(
        options.split, config, options.data, request.cli_overrides, run_split, findings, partial(_read, file)
    )
    dataset = union([each.whole for each in sets])
    with_masks = file.has_masks and bool(dataset.images.sizes.all() and dataset.objects.masks.lengths.any())
    if file.has_masks and not with_masks:
        findings.add("note", dataset.source, "it lacks masks or image sizes, so only the detections' boxes are scored.")
    results = file.on(dataset, findings, with_masks)
    if sets[0].split:
        dataset, results = held_out_results(sets[0], results, run_split is not None, findings)
    dataset = for_scoring(dataset, findings)
    limit = detection_limit(dataset, scoring_limit(dataset, config))
    warn_of_detection_limit(dataset, limit, findings)
    findings.report()
    log.info(f"Scoring {counted(len(dataset.images), 'image')} of {dataset.source}.")
    scores = score_detections(
        dataset, results, limit, with_masks, options.official, options.threshold, config.KRCNN.OKS_SIGMAS
    )
    scored = {"model": path.name} | data_and_split(dataset, sets[0].part)
    scores.figures.update(images_per_second=None, scored=scored)
    write_report(folder, scores)
    write_suspects(folder, scores)
    return scores


def _read(file: ResultsFile, config: Config, role: Role, index: int, findings: Findings) -> Dataset:
    source = source_of((config.TRAIN if role == "TRAIN" else config.TEST).DATASETS[index], config, role)
    records, with_masks = read_records(source, config.EXIF, findings), file.has_masks
    dataset = as_dataset(records, source, findings, with_masks)
    if file.has_keypoints and any(any(parse_keypoints(it.keypoints) or ()) for it in records.file.annotations or ()):
        dataset = with_keypoints(dataset, records.file, findings)
    elif file.has_keypoints:
        findings.add("note", dataset.source, "it has no keypoints, so those of the detections are not scored.")
    # YOLO's boxes mean nothing without their pictures' sizes, and a model was not run on the images that it skipped.
    if config.SKIP_MISSING_IMAGES or (parse_part(source.annotations)[1] and not dataset.images.sizes.all()):
        dataset = check_images(dataset, source, config, role, findings)
    dataset = check_boxes(dataset, findings)
    if with_masks and dataset.images.sizes.all():
        of_masks = Findings()
        dataset = check_masks(dataset, of_masks)
        findings.found += [] if of_masks.errors else of_masks.found  # with no masks at all, the boxes are still scored
    # The report shows the images, and a split depends on them.
    return with_images_at_hand(dataset, source, config.EXIF, decode=role == "TRAIN")
