"""Which images `eval` scores, for each `--split`, and what a result calls them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rcnn_cli.config.keys import Settings
from rcnn_cli.config.merge import updated
from rcnn_cli.config.schema import Config
from rcnn_cli.data.checks.findings import Finding, Findings
from rcnn_cli.data.dataset import Array, Dataset, union
from rcnn_cli.data.file_names import SplitName, split_mentioned
from rcnn_cli.data.formats.coco_results import Results
from rcnn_cli.data.read import Reader, read_checked
from rcnn_cli.data.sources.folder_layouts import file_for_testing, folder_of, split_of
from rcnn_cli.data.sources.locate import NO_DATA, absolute_data_paths, data_settings, scoring_settings, source_of
from rcnn_cli.data.sources.parts import is_whole_set
from rcnn_cli.data.splits.assign import automatic_holdout, parted, warn_if_trained_on
from rcnn_cli.data.splits.holdout import hold_out_by_name
from rcnn_cli.data.splits.split_file import Split
from rcnn_cli.files.paths import expand_home
from rcnn_cli.messages import InputError, counted

HELD_OUT, TRAINED_ON = "held out", "train"


class ScoredSet(NamedTuple):
    name: str  # as in `TEST.DATASETS`, or HELD_OUT or TRAINED_ON
    whole: Dataset
    held: Array | None = None  # the images of `whole` that are scored, if not all
    split: Split | None = None  # which chose them

    @property
    def part(self) -> str:
        """Which part of its files it is. Empty for all of them."""
        return self.name if self.split else ""

    @property
    def dataset(self) -> Dataset:
        return self.whole if self.held is None else self.whole.with_images(self.held)


def scored_sets(
    config: Config,
    data: Sequence[Path],
    cli_overrides: Settings,
    run_split: Split | None,
    findings: Findings,
    read: Reader,
) -> list[ScoredSet]:
    """What `eval` scores: its `--data`, or else the config's validation data. `run_split` is the model's."""
    settings = scoring_settings(data, config)
    is_runs_data = not data or set(settings["TRAIN.DATASETS"]) == set(config.TRAIN.DATASETS)
    config = updated(config, settings | cli_overrides)
    if not config.TEST.DATASETS:
        if not config.TRAIN.DATASETS:
            raise InputError("There is no data. Give a folder or a COCO json with --data, or set TEST.DATASETS.")
        config = updated(config, absolute_data_paths(config))
    if config.TEST.DATASETS:
        for name in settings.get("TRAIN.DATASETS", ()):
            findings.add("note", name, "not scored: beside data with a validation file, all of it is for training.")
        sets = [
            ScoredSet(name, read(config, "TEST", index, findings)) for index, name in enumerate(config.TEST.DATASETS)
        ]
        # A run may have split a folder whose name makes it look like validation data.
        whole, are_folders = (
            union([each.whole for each in sets]),
            data and all(is_whole_set(expand_home(p)) for p in data),
        )
        if run_split and are_folders and run_split.describes(whole.images):
            sets = [_held_out_set(whole, run_split, True, findings)]
        elif run_split and not data and "TEST.DATASETS" not in cli_overrides:
            _warn_if_changed(whole, run_split, findings)
    else:
        whole = union([read(config, "TRAIN", index, findings) for index in range(len(config.TRAIN.DATASETS))])
        sets = [_held_out_set(whole, run_split, is_runs_data and "TRAIN.DATASETS" not in cli_overrides, findings)]
    if run_split:
        warn_if_trained_on(union([each.dataset for each in sets]), run_split, "the model was", findings)
    return sets


def sets_of_split(
    split: SplitName,
    config: Config,
    data: Sequence[Path],
    cli_overrides: Settings,
    run_split: Split | None,
    findings: Findings,
    read: Reader,
) -> list[ScoredSet]:
    """`scored_sets` for any `--split`."""
    if split == "val":
        return scored_sets(config, data, cli_overrides, run_split, findings, read)
    if split == "train":
        return [_trained_on(config, data, cli_overrides, run_split, findings, read)]
    if data:
        files = [file_for_testing(folder) if is_whole_set(folder := expand_home(path)) else path for path in data]
        return scored_sets(config, files, cli_overrides, run_split, findings, read)
    tests = {"TEST.DATASETS": files_for_testing(config)}
    return scored_sets(config, (), cli_overrides | tests, run_split, findings, read)


def files_for_testing(config: Config) -> tuple[str, ...]:
    """The test split of each data set that the config trains on."""
    if not config.TRAIN.DATASETS:
        raise InputError(NO_DATA)
    folders = [folder_of(source_of(name, config, "TRAIN").annotations) for name in config.TRAIN.DATASETS]
    return tuple(str(file_for_testing(folder)) for folder in dict.fromkeys(folders))


def testing_set(config: Config, findings: Findings) -> Dataset | None:
    """The test split, if there is one that can be read. Training does not need it, so its errors become warnings."""
    with suppress(InputError):
        config, of_test = updated(config, {"TEST.DATASETS": files_for_testing(config)}), Findings()
        parts = [
            read_checked(config, "TEST", index, of_test, "if present") for index in range(len(config.TEST.DATASETS))
        ]
        findings.found += [Finding("warning", message) for message in of_test.errors if message not in findings.errors]
        return None if of_test.errors else union(parts)
    return None


def _trained_on(
    config: Config,
    data: Sequence[Path],
    cli_overrides: Settings,
    run_split: Split | None,
    findings: Findings,
    read: Reader,
) -> ScoredSet:
    """The training files, less the images that are held out of them."""
    if data:
        given = updated(config, data_settings(data))
        is_runs_data = absolute_data_paths(given)["TRAIN.DATASETS"] == config.TRAIN.DATASETS
        config = config if is_runs_data else updated(given, {"EXIF": "auto"})
    config = updated(config, cli_overrides)
    if not config.TRAIN.DATASETS:
        raise InputError(NO_DATA)
    whole = union([read(config, "TRAIN", index, findings) for index in range(len(config.TRAIN.DATASETS))])
    is_other_file = (
        data
        and not any(is_whole_set(expand_home(path)) for path in data)
        and not (run_split and run_split.describes(whole.images))
    )
    if is_other_file or absolute_data_paths(config)["TEST.DATASETS"]:
        return ScoredSet(TRAINED_ON, whole)
    held_out = _held_out_set(whole, run_split, False, Findings())
    return held_out._replace(name=TRAINED_ON, held=None if held_out.held is None else ~held_out.held)


def _held_out_set(whole: Dataset, run_split: Split | None, is_runs_data: bool, findings: Findings) -> ScoredSet:
    if run_split and run_split.held_out and (is_runs_data or run_split.describes(whole.images)):
        held = run_split.sides(whole.images)[1]
        if held.sum() < len(run_split.val):
            message = (
                f"it has only {held.sum():,} of the {counted(len(run_split.val), 'image')} that the run validated on."
            )
            fix = "" if held.any() else " Give a json with --data to score all of it."
            findings.add("warning" if held.any() else "error", whole.source, message + fix)
        return ScoredSet(HELD_OUT, whole, held, run_split)
    held = automatic_holdout(whole, findings, run_split)
    return ScoredSet(HELD_OUT, whole, held if held.any() else None, Split.of(*parted(whole, held), held_out=True))


def held_out_results(
    scored: ScoredSet, results: Results, is_stored: bool, findings: Findings
) -> tuple[Dataset, Results]:
    """The held-out images, and those of a file's `results` on the whole data that are on them."""
    whole, held = scored.whole, scored.held
    if held is None:
        return whole, results
    covered = np.isin(np.arange(len(held)), results.images)
    if scored.name == TRAINED_ON:
        return _only(whole, held, results)
    if not is_stored and (covered & ~held).any() and (by_name := hold_out_by_name(whole))[covered].all():
        held = by_name  # they are of a run that stored no split
    others, what = whole.images.names[covered & ~held], "with detections, outside the held-out part"
    if covered[held].mean() > 0.5:
        findings.group("note", whole.source, others, "image", what, "Not scored. A json in --data is scored whole.")
    else:
        fix = "Most of that part has none. Name the run that made them, or give a json to score all of it."
        findings.group("warning" if covered[held].any() else "error", whole.source, others, "image", what, fix)
    return _only(whole, held, results)


def _only(whole: Dataset, kept: Array, results: Results) -> tuple[Dataset, Results]:
    results = results[kept[results.images]]
    return whole.with_images(kept), replace(results, images=(np.cumsum(kept) - 1)[results.images])


def data_and_split(dataset: Dataset, part: str = "") -> dict[str, str]:
    """The names of the files and of the split that a result is for. Results get passed around, so with no path."""
    files = [Path(file) for file in dataset.files]
    names = [f"{file.parent.name}/{file.name}" if _folder_names_split(file) else file.name for file in files]
    splits = dict.fromkeys(split_of(file) or "all" for file in files)
    return {"data": " + ".join(names), "split": part or " + ".join(splits)}


def _folder_names_split(file: Path) -> bool:
    return split_of(file) is not None and split_mentioned(file.stem) is None


def _warn_if_changed(val: Dataset, split: Split, findings: Findings) -> None:
    """A validation file is the user's to edit, and is scored as it is now."""
    same = int(split.recognised(val.images)[1].sum())
    if not same == len(val.images) == len(split.val):
        then = f"{same:,} of the {len(split.val):,} that the run validated on"
        message = f"it now has {counted(len(val.images), 'image')}, with {then}, so the scores do not compare."
        findings.add("warning", val.source, message)
