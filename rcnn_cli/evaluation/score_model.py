"""What `rcnn eval` does with a model: each of its test sets in turn, and then all of them together."""

from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from rcnn_cli.config.architectures import score_threshold_key
from rcnn_cli.config.keys import flatten
from rcnn_cli.config.merge import Request
from rcnn_cli.config.schema import Config
from rcnn_cli.data.checks.boxes import for_scoring, scoring_limit, warn_of_detection_limit
from rcnn_cli.data.checks.findings import Findings, Level
from rcnn_cli.data.checks.pixel_range import warn_of_levels
from rcnn_cli.data.dataset import Dataset, Skeleton, union
from rcnn_cli.data.formats.coco_results import DETECTIONS, Results
from rcnn_cli.data.read import labelled_as, read_checked
from rcnn_cli.data.splits.of_run import run_of, split_of_run
from rcnn_cli.data.splits.scored_sets import ScoredSet, data_and_split, sets_of_split
from rcnn_cli.data.splits.split_file import SPLIT
from rcnn_cli.evaluation.evaluate import PROPOSALS, evaluate, score_results, write_detections
from rcnn_cli.evaluation.options import ScoringOptions
from rcnn_cli.files.outputs import guard_outputs
from rcnn_cli.files.paths import expand_home
from rcnn_cli.inference.onnx_runner import start_onnx
from rcnn_cli.inference.per_image import shrinking_warning
from rcnn_cli.inference.runner import InferenceRunner
from rcnn_cli.messages import counted, log
from rcnn_cli.metrics.summary import Scores, unmet_expectations
from rcnn_cli.model.own_parts import OwnParts
from rcnn_cli.report.html import METRICS, REPORT, write_report
from rcnn_cli.report.suspects_csv import SUSPECTS, write_suspects
from rcnn_cli.runtime.device import Hardware, start_runtime
from rcnn_cli.weights.load import with_class_names_from
from rcnn_cli.weights.load_detector import model_and_config, model_weights
from rcnn_cli.weights.read import BEST
from rcnn_cli.weights.types import Weights

WRITTEN = (METRICS, REPORT, SUSPECTS, DETECTIONS, PROPOSALS, SPLIT)  # for each test set


def score_model(
    source: str | None, request: Request, options: ScoringOptions, hardware: Hardware, folder: Path, parts: OwnParts
) -> tuple[Scores, list[str]]:
    """The scores of all test sets together, with each one's figures under `datasets`; and the expectations not met."""
    weights = model_weights(source, request)
    model, config = model_and_config(weights, request, parts)
    sets = sets_for_model(weights, config, request, options)
    key = score_threshold_key(config)
    if options.threshold is not None and options.threshold < (least := flatten(config)[key]):
        log.warning(f"The model gives no detection under {key} ({least:g}). Lower that too, to score at --threshold.")
    runner = InferenceRunner(model, start_runtime(hardware)) if model else start_onnx(weights.graph, config, hardware)
    scored, figures, unmet = [], {}, []
    for place, (each, dataset) in enumerate(sets, 1):
        log.info(f"Scoring {counted(len(dataset.images), 'image')} of {dataset.source}.")
        into = folder / f"{place}-{Path(each.name).stem}" if len(sets) > 1 else folder
        with guard_outputs(into, WRITTEN):
            scores = evaluate(runner, dataset, official=options.official, threshold=options.threshold)
            _write(into, scores, weights, each.part)
            figures[each.name] = scores.figures | {"file": str(write_detections(into, scores))}
            if each.split:  # so that these detections are scored on the same images later
                each.split.write(into)
            else:
                (into / SPLIT).unlink(missing_ok=True)
        scored.append(scores)
        unmet += unmet_expectations(scores.figures, each.name, config)
    if len(sets) == 1:
        return scored[0]._replace(figures=figures[sets[0][0].name]), unmet
    together = _pooled(scored, config, options)
    _write(folder, together, weights)
    together.figures.update(file=str(write_detections(folder, scored[0])), datasets=figures)
    return together, unmet


def sets_for_model(
    weights: Weights, config: Config, request: Request, options: ScoringOptions
) -> list[tuple[ScoredSet, Dataset]]:
    """Each set that `options` ask for, and its data with the model's labels."""
    findings, settings = Findings(), request.cli_overrides
    run_split = split_of_run(options.run if weights.graph else weights.source, options.data, settings)
    sets = sets_of_split(options.split, config, options.data, settings, run_split, findings, read_checked)
    datasets = [_for_model(each.dataset, weights, config, findings) for each in sets]
    findings.report()
    return list(zip(sets, datasets))


def _for_model(dataset: Dataset, weights: Weights, config: Config, findings: Findings) -> Dataset:
    """With the model's labels. A file that lists no categories gets the model's ids for them too."""
    dataset = for_scoring(dataset, findings)
    warn_of_levels(config, dataset, findings)
    if len(sizes := dataset.images.sizes):
        largest = sizes.prod(1).argmax()
        if warning := shrinking_warning(dataset.images.names[largest], sizes[largest], config):
            findings.add("warning", dataset.source, warning)
    if config.MODEL.RPN_ONLY:
        return dataset
    if config.MODEL.KEYPOINTS_ON and not findings.errors:
        options = config.KRCNN
        dataset = dataset.with_skeleton(Skeleton(options.NAMES, options.FLIP_IDX, options.SKELETON), "the model")
    warn_of_detection_limit(dataset, scoring_limit(dataset, config), findings)
    classes = with_class_names_from(weights, dataset, allow_spare=True).classes
    dataset = labelled_as(dataset, classes.names, "the model", findings)
    dataset = replace(dataset, categories=dataset.categories or tuple(zip(classes.ids, classes.names)))
    listed = dataset.category_ids()
    unlisted = [name for name in classes.names if name not in listed]
    outcome = f"With no id to give them, their detections are left out of {DETECTIONS}."
    level: Level = "note" if len(dataset.objects) else "warning"
    findings.group(level, dataset.source, unlisted, "class", "of the model that it does not list", outcome)
    return dataset


def _pooled(scored: list[Scores], config: Config, options: ScoringOptions) -> Scores:
    """As one data set, which is how training chooses the best weights."""
    starts = np.cumsum([0, *(len(each.dataset.images) for each in scored)])
    results = [replace(each.results, images=each.results.images + start) for each, start in zip(scored, starts)]
    dataset = union([each.dataset for each in scored])
    scores = score_results(dataset, Results.joined(results), config, options.official, options.threshold)
    seconds = sum(each.figures["images"] / each.figures["images_per_second"] for each in scored)
    highest = max(each.figures["highest_score"] for each in scored)
    scores.figures.update(images_per_second=len(dataset.images) / seconds, highest_score=highest)
    return scores


def _write(folder: Path, scores: Scores, weights: Weights, part: str = "") -> None:
    scores.figures["scored"] = {"model": _model_name(weights.source)} | data_and_split(scores.dataset, part)
    write_report(folder, scores)
    write_suspects(folder, scores)


def _model_name(source: str) -> str:
    """Without the folders that it lies in, or an address's password and query."""
    if "://" in source:
        return Path(urlsplit(source).path).name if source.startswith("http") else source
    path = expand_home(source).resolve()
    if path.is_dir():
        return f"{path.name}/{BEST}" if (path / BEST).exists() else path.name
    return f"{run.resolve().name}/{path.name}" if (run := run_of(source)) else path.name
