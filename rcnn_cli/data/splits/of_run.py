"""Finding the train/validation split of a run, which a command may name by its folder, its weights or its config."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rcnn_cli.config.keys import Settings
from rcnn_cli.config.merge import build, updated
from rcnn_cli.config.parse import RUN
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.sources.locate import data_settings
from rcnn_cli.data.sources.parts import is_whole_set
from rcnn_cli.data.splits.assign import Data, read_unsplit_run
from rcnn_cli.data.splits.fingerprints import coarse_fingerprint, fingerprint
from rcnn_cli.data.splits.split_file import SPLIT, Split, read_split
from rcnn_cli.files.paths import expand_home
from rcnn_cli.files.read import read_json
from rcnn_cli.messages import InputError, log

Record = dict[str, Any]
_DATA_KEYS = ("TRAIN.DATASETS", "TEST.DATASETS", "IMAGE_DIR", "DATA_ROOT")


def is_run_record(about: Record) -> bool:
    """Return True if `about`, the content of a run.json, is ours. Other tools write files of that name too."""
    return all(isinstance(about.get(part), dict) for part in ("asked", "data", "config"))


def run_of(source: str | None) -> Path | None:
    if source and (path := expand_home(source)).exists():
        folder = path if path.is_dir() else path.parent
        folder = folder.parent if folder.name == "snapshots" else folder
        with suppress(InputError):
            return folder if is_run_record(_record(folder)) else None
    return None


def _record(run: Path) -> Record:
    return read_json(run / RUN, Record, "a run's record")


def own_code_of_run(source: str | None) -> dict[str, str]:
    """The names of what was passed in from Python to train the run that `source` belongs to."""
    return dict(_record(run).get("own_code", {})) if (run := run_of(source)) else {}


def has_split(about: Record) -> bool:
    """Return True if the run stored its split.

    A run without one has only checksums, and its split is worked out again.
    """
    return "split" in about


def fingerprints(data: Data, about: Record) -> dict[str, str]:
    """Return the fingerprints of `data`, in the version that the run with the record `about` stores."""
    checksum = fingerprint if has_split(about) else coarse_fingerprint
    return {"training": checksum(data.train), "validation": checksum(data.val)}


def split_of_run(source: str | None, data: Sequence[Path] = (), settings: Settings | None = None) -> Split | None:
    """Return the split of the run that `source` belongs to, or None if there is no such run or the split is unknown.

    `data` and `settings` come from the command line, and help to find data that has moved.
    """
    if not (run := run_of(source)):
        return None
    if has_split(about := _record(run)):
        if (run / SPLIT).exists():
            return read_split(run)
        log.warning(f"{run} has lost its {SPLIT}, so the images that it was trained on are not known.")
        return None
    places = {name: value for name, value in (settings or {}).items() if name in _DATA_KEYS}
    return _recovered(run, about, data, places)


def _recovered(run: Path, about: Record, data: Sequence[Path], places: Settings) -> Split | None:
    """Recompute the split of a run that stored none, and verify it against the run's checksums."""
    stored = build(about["config"])
    if stored.TEST.DATASETS:
        return None
    for moved in ({}, data_settings(data) | places):
        with suppress(InputError):
            found = read_unsplit_run(updated(stored, moved), Findings())
            if fingerprints(found, about) == about["data"]:
                return found.split()
    if places.get("TEST.DATASETS") or (data and not any(is_whole_set(expand_home(path)) for path in data)):
        return None  # nothing is to be held out
    problem = f"{run} stored no list of its validation images, and the data that it was trained on has changed"
    if not data and "TRAIN.DATASETS" not in places:
        raise InputError(f"{problem} or moved. Give that data with --data, or a json of images that it has not seen.")
    log.warning(f"{problem} or is not here. If this is that data, the images held out may be ones that it learnt.")
    return None
