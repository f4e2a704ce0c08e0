"""Which images train and which validate. Every command asks here."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rcnn_cli.config.merge import updated
from rcnn_cli.config.schema import Config
from rcnn_cli.data.checks.boxes import for_scoring, for_training
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.checks.leaks import TOO_GOOD, compare_classes, without_leaks
from rcnn_cli.data.dataset import Array, Dataset, union
from rcnn_cli.data.read import labelled_as, read_checked, read_training_files
from rcnn_cli.data.sources.folder_layouts import validation_file
from rcnn_cli.data.sources.locate import absolute_data_paths
from rcnn_cli.data.splits.holdout import hold_out, hold_out_by_name
from rcnn_cli.data.splits.split_file import Split
from rcnn_cli.messages import InputError, counted


class Data(NamedTuple):
    train: Dataset  # cleaned for training
    val: Dataset  # as annotated, and labelled with the training classes; several test sets are one
    held_out: bool  # `val` was taken from the training files

    def split(self) -> Split:
        return Split.of(self.train, self.val, self.held_out)


def read_data(config: Config, findings: Findings, run_split: Split | None = None, earlier: Split | None = None) -> Data:
    """What training uses. `run_split` is a resumed run's split, and `earlier` that of the starting weights."""
    config = updated(config, absolute_data_paths(config))
    train = read_training_files(config, findings)
    if config.TEST.DATASETS:
        tests = [read_checked(config, "TEST", index, findings) for index in range(len(config.TEST.DATASETS))]
        data = _cleaned(train, union(tests), config, findings)
        data = data._replace(train=without_leaks(data.train, tests, findings))
    else:
        _mention_validation_file(Path(config.TRAIN.DATASETS[0]), findings)
        held = (
            run_split.held(train.images)
            if run_split and run_split.held_out
            else automatic_holdout(train, findings, earlier)
        )
        data = _cleaned(*parted(train, held), config, findings)
    compare_classes(train, data.train, data.val, findings, data.held_out)
    if earlier:
        warn_if_trained_on(data.val, earlier, "the starting weights were", findings)
    return data


def read_unsplit_run(config: Config, findings: Findings) -> Data:
    """The data of a run that stored no split, exactly as that run read and divided it."""
    config = updated(config, absolute_data_paths(config))
    train = read_training_files(config, findings, literal=True)
    if config.TEST.DATASETS:
        return _cleaned(train, read_checked(config, "TEST", 0, findings, literal=True), config, findings)
    return _cleaned(*parted(train, hold_out_by_name(train)), config, findings)


def parted(dataset: Dataset, held: Array) -> tuple[Dataset, Dataset]:
    """With nothing to hold out, the scores are on the training images."""
    return (dataset.with_images(~held), dataset.with_images(held)) if held.any() else (dataset, dataset)


def automatic_holdout(dataset: Dataset, findings: Findings, earlier: Split | None) -> Array:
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


def warn_if_trained_on(val: Dataset, split: Split, who: str, findings: Findings) -> None:
    seen = val.images.names[split.same_pixels(val.images)[0]]
    findings.group("warning", val.source, seen, "image", f"that {who} trained on", TOO_GOOD)


def training_set(config: Config, findings: Findings, run_split: Split | None) -> Dataset:
    """The images that training sees: those of the run whose split is `run_split`, if this is its data."""
    if run_split:
        dataset = read_training_files(config, findings)
        if run_split.same_pixels(dataset.images)[0].any():
            return for_training(dataset.with_images(run_split.sides(dataset.images)[0]), config, findings)
    return read_data(config, findings).train
