"""Which images train and which validate. Every command asks here."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rcnn_cli.config.keys import Settings
from rcnn_cli.config.merge import updated
from rcnn_cli.config.schema import Config
from rcnn_cli.data.checks.boxes import for_scoring, for_training
from rcnn_cli.data.checks.findings import Finding, Findings
from rcnn_cli.data.checks.leaks import TOO_GOOD, compare_classes, without_leaks
from rcnn_cli.data.dataset import Array, Dataset, union
from rcnn_cli.data.file_names import SplitName, split_mentioned
from rcnn_cli.data.formats.coco_results import Results
from rcnn_cli.data.read import Reader, labelled_as, read_checked, read_training_files
from rcnn_cli.data.sources.folder_layouts import file_for_testing, folder_of, split_of, validation_file
from rcnn_cli.data.sources.locate import NO_DATA, absolute_data_paths, data_settings, scoring_settings, source_of
from rcnn_cli.data.sources.parts import is_whole_set
from rcnn_cli.data.splits.holdout import hold_out, hold_out_by_name
from rcnn_cli.data.splits.split_file import Split
from rcnn_cli.files.paths import expand_home
from rcnn_cli.messages import InputError, counted

HELD_OUT, TRAINED_ON = "held out", "train"


class Data(NamedTuple):
    train: Dataset  # cleaned for training
    val: Dataset  # as annotated, and labelled with the training classes; several test sets are one
    held_out: bool  # `val` was taken from the training files

    def split(self) -> Split:
        return Split.of(self.train, self.val, self.held_out)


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


def read_data(config: Config, findings: Findings, own: Split | None = None, earlier: Split | None = None) -> Data:
    """What training uses. `own` is the split of a run that is resumed, and `earlier` that of the starting weights."""
    config = updated(config, absolute_data_paths(config))
    train = read_training_files(config, findings)
    if config.TEST.DATASETS:
        tests = [read_checked(config, "TEST", index, findings) for index in range(len(config.TEST.DATASETS))]
        data = _cleaned(train, union(tests), config, findings)
        data = data._replace(train=without_leaks(data.train, tests, findings))
    else:
        _mention_validation_file(Path(config.TRAIN.DATASETS[0]), findings)
        held = own.held(train.images) if own and own.held_out else _held_out(train, findings, earlier)
        data = _cleaned(*_parted(train, held), config, findings)
    compare_classes(train, data.train, data.val, findings, data.held_out)
    if earlier:
        _warn_if_trained_on(data.val, earlier, "the starting weights were", findings)
    return data


def read_unsplit_run(config: Config, findings: Findings) -> Data:
    """The data of a run that stored no split, exactly as that run read and divided it."""
    config = updated(config, absolute_data_paths(config))
    train = read_training_files(config, findings, literal=True)
    if config.TEST.DATASETS:
        return _cleaned(train, read_checked(config, "TEST", 0, findings, literal=True), config, findings)
    return _cleaned(*_parted(train, hold_out_by_name(train)), config, findings)


def _parted(dataset: Dataset, held: Array) -> tuple[Dataset, Dataset]:
    """With nothing to hold out, the scores are on the training images."""
    return (dataset.with_images(~held), dataset.with_images(held)) if held.any() else (dataset, dataset)


def _held_out(dataset: Dataset, findings: Findings, earlier: Split | None) -> Array:
    """The automatic choice. What an `earlier` run trained on validates only if there is nothing else."""
    nothing = np.zeros(len(dataset.images), bool)
    if earlier and (known := earlier.same_pixels(dataset.images))[0].any():
        trained, validated = known
        if (held := hold_out(dataset, Findings(), trained, validated & earlier.held_out)).any():
            count = counted(int(held.sum()), "image")
            findings.add("note", dataset.source, f"{count} that the weights were not trained on are held out.")
            return held
    return hold_out(dataset, findings, nothing, nothing)


def _cleaned(train: Dataset, val: Dataset, config: Config, findings: Findings) -> Data:
    val = for_scoring(val, findings) if len(val.objects) else val
    val = labelled_as(val, train.classes, "the training data", findings)
    val = val if findings.errors else val.with_skeleton(train.skeleton, "the training data")
    train = for_training(train, config, findings)
    if not findings.errors:
        if train.objects.is_crowd.all():
            findings.add("error", train.source, "it has no usable boxes to train on.")
        elif val.objects.is_crowd.all():
            findings.add("error", val.source, "it has no boxes to validate on. Give another file with --val.")
    return Data(train, val, held_out=not config.TEST.DATASETS)


def _mention_validation_file(training: Path, findings: Findings) -> None:
    with suppress(InputError):
        if training.is_file() and (beside := validation_file(training.parent)) not in (None, training):
            findings.add(
                "note", str(beside), "not used, since one json was named. Add it with --val, or give the folder."
            )


def _warn_if_trained_on(val: Dataset, split: Split, who: str, findings: Findings) -> None:
    seen = val.images.names[split.same_pixels(val.images)[0]]
    findings.group("warning", val.source, seen, "image", f"that {who} trained on", TOO_GOOD)


def _warn_if_changed(val: Dataset, split: Split, findings: Findings) -> None:
    """A validation file is the user's to edit, and is scored as it is now."""
    same = int(split.recognised(val.images)[1].sum())
    if not same == len(val.images) == len(split.val):
        then = f"{same:,} of the {len(split.val):,} that the run validated on"
        message = f"it now has {counted(len(val.images), 'image')}, with {then}, so the scores do not compare."
        findings.add("warning", val.source, message)


def training_set(config: Config, findings: Findings, own: Split | None) -> Dataset:
    """The images that training sees: those of the run whose split is `own`, if this is its data."""
    if own:
        dataset = read_training_files(config, findings)
        if own.same_pixels(dataset.images)[0].any():
            return for_training(dataset.with_images(own.sides(dataset.images)[0]), config, findings)
    return read_data(config, findings).train


def scored_sets(
    config: Config, data: Sequence[Path], cli_overrides: Settings, own: Split | None, findings: Findings, read: Reader
) -> list[ScoredSet]:
    """What `eval` scores: its `--data`, or else the config's validation data. `own` is the split of the model's run."""
    settings = scoring_settings(data, config)
    is_own_data = not data or set(settings["TRAIN.DATASETS"]) == set(config.TRAIN.DATASETS)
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
        if own and are_folders and own.describes(whole.images):
            sets = [_held_out_set(whole, own, True, findings)]
        elif own and not data and "TEST.DATASETS" not in cli_overrides:
            _warn_if_changed(whole, own, findings)
    else:
        whole = union([read(config, "TRAIN", index, findings) for index in range(len(config.TRAIN.DATASETS))])
        sets = [_held_out_set(whole, own, is_own_data and "TRAIN.DATASETS" not in cli_overrides, findings)]
    if own:
        _warn_if_trained_on(union([each.dataset for each in sets]), own, "the model was", findings)
    return sets


def sets_of_split(
    split: SplitName,
    config: Config,
    data: Sequence[Path],
    cli_overrides: Settings,
    own: Split | None,
    findings: Findings,
    read: Reader,
) -> list[ScoredSet]:
    """`scored_sets` for any `--split`."""
    if split == "val":
        return scored_sets(config, data, cli_overrides, own, findings, read)
    if split == "train":
        return [_trained_on(config, data, cli_overrides, own, findings, read)]
    if data:
        files = [file_for_testing(folder) if is_whole_set(folder := expand_home(path)) else path for path in data]
        return scored_sets(config, files, cli_overrides, own, findings, read)
    tests = {"TEST.DATASETS": files_for_testing(config)}
    return scored_sets(config, (), cli_overrides | tests, own, findings, read)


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
    config: Config, data: Sequence[Path], cli_overrides: Settings, own: Split | None, findings: Findings, read: Reader
) -> ScoredSet:
    """The training files, less the images that are held out of them."""
    if data:
        given = updated(config, data_settings(data))
        is_own = absolute_data_paths(given)["TRAIN.DATASETS"] == config.TRAIN.DATASETS
        config = config if is_own else updated(given, {"EXIF": "auto"})
    config = updated(config, cli_overrides)
    if not config.TRAIN.DATASETS:
        raise InputError(NO_DATA)
    whole = union([read(config, "TRAIN", index, findings) for index in range(len(config.TRAIN.DATASETS))])
    is_other_file = (
        data and not any(is_whole_set(expand_home(path)) for path in data) and not (own and own.describes(whole.images))
    )
    if is_other_file or absolute_data_paths(config)["TEST.DATASETS"]:
        return ScoredSet(TRAINED_ON, whole)
    held_out = _held_out_set(whole, own, False, Findings())
    return held_out._replace(name=TRAINED_ON, held=None if held_out.held is None else ~held_out.held)


def _held_out_set(whole: Dataset, own: Split | None, is_own_data: bool, findings: Findings) -> ScoredSet:
    if own and own.held_out and (is_own_data or own.describes(whole.images)):
        held = own.sides(whole.images)[1]
        if held.sum() < len(own.val):
            message = f"it has only {held.sum():,} of the {counted(len(own.val), 'image')} that the run validated on."
            fix = "" if held.any() else " Give a json with --data to score all of it."
            findings.add("warning" if held.any() else "error", whole.source, message + fix)
        return ScoredSet(HELD_OUT, whole, held, own)
    held = _held_out(whole, findings, own)
    return ScoredSet(HELD_OUT, whole, held if held.any() else None, Split.of(*_parted(whole, held), held_out=True))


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
