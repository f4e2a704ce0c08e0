"""Where a config's data sets are, and the keys that the command line's data options stand for."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from rcnn_cli.config.keys import Settings
from rcnn_cli.config.schema import Config
from rcnn_cli.data.sources.catalog import CATALOGUE, catalogued, data_root, is_catalogued
from rcnn_cli.data.sources.folder_layouts import Source, split_of, training_file, validation_file
from rcnn_cli.data.sources.parts import is_whole_set, parse_part
from rcnn_cli.files.paths import expand_home
from rcnn_cli.messages import InputError

Role = Literal["TRAIN", "TEST"]
NO_DATA = "There is no data. Give a folder, a COCO json or a YOLO .yaml with --data, or set TRAIN.DATASETS."


def data_settings(
    data: Path | Sequence[Path] | None,
    val: Path | Sequence[Path] | None = None,
    images: Path | None = None,
    exif: str | None = None,
) -> Settings:
    """Return the config settings that `--data`, `--val`, `--images` and `--exif` stand for."""
    settings: Settings = {"EXIF": str(exif)} if exif else {}
    if data:
        settings |= {"TRAIN.DATASETS": _given(data), "TEST.DATASETS": (), "IMAGE_DIR": ""}
    if val:
        settings["TEST.DATASETS"] = _given(val)
    if images is not None:
        if not expand_home(images).is_dir():
            raise InputError(f"--images {images} is not a folder.")
        settings["IMAGE_DIR"] = str(expand_home(images).absolute())
    return settings


def _given(paths: Path | Sequence[Path]) -> tuple[str, ...]:
    """Convert `paths` to entries for `DATASETS`, without duplicates: absolute paths, or names from the catalogue."""
    names: dict[Path, str] = {}
    for path in [paths] if isinstance(paths, Path) else paths:
        if not (exists := _exists(expand_home(path))) and not is_catalogued(str(path)):
            raise InputError(f"The data {path} does not exist.")
        names.setdefault(expand_home(path).resolve(), str(expand_home(path).absolute() if exists else path))
    return tuple(names.values())


def scoring_settings(data: Sequence[Path], config: Config) -> Settings:
    """Return the config settings that `rcnn eval --data` stands for.

    `config` is the model's own. Its `IMAGE_DIR` and `EXIF` apply only to its own data, so they are reset for any other.
    A folder with no validation file goes into `TRAIN.DATASETS`, since a part of its training file is scored.
    """
    if not data:
        return {}
    whole, to_split = list[str](), list[str]()
    for name in _given(data):
        file = name if is_catalogued(name) else str(source_of(name, config, "TEST").annotations)
        (to_split if is_whole_set(Path(name)) and not _has_scoring_file(Path(name)) else whole).append(file)
    settings: Settings = {"TRAIN.DATASETS": tuple(to_split), "TEST.DATASETS": tuple(whole)}
    is_own = set(whole + to_split) <= set(config.TRAIN.DATASETS + config.TEST.DATASETS)
    return settings | ({} if is_own else {"IMAGE_DIR": "", "EXIF": "auto"})


def _has_scoring_file(folder: Path) -> bool:
    file = validation_file(folder) or training_file(folder)
    with suppress(InputError):  # several files could be for training, so this one is not
        return file != training_file(folder) or split_of(file) in ("val", "test")
    return True


def has_training_data(config: Config) -> bool:
    """Return True if the config names training data, and any catalogued data set among it is on this machine.

    The baseline configs name COCO whether or not it is installed.
    """
    names = config.TRAIN.DATASETS
    return bool(names) and all(
        name not in CATALOGUE or (data_root(config) / CATALOGUE[name][0]).exists() for name in names
    )


def require_data(config: Config) -> None:
    """Raise `InputError` early if a training run would not find its annotation files."""
    if not config.TRAIN.DATASETS:
        raise InputError(NO_DATA)
    for name in config.TRAIN.DATASETS:
        source_of(name, config, "TRAIN")
    for name in absolute_data_paths(config)["TEST.DATASETS"]:
        source_of(name, config, "TEST")


def _exists(path: Path) -> bool:
    return parse_part(path)[0].exists()


def _path_of(name: str, config: Config) -> Path:
    path = expand_home(name)
    return path if _exists(path) else data_root(config) / path


def source_of(name: str, config: Config, role: Role) -> Source:
    path = _path_of(name, config)
    images = expand_home(config.IMAGE_DIR) if config.IMAGE_DIR else None
    if is_catalogued(name):
        source = catalogued(name, config)
        return source._replace(image_folder=images) if images else source
    if not _exists(path):
        raise InputError(
            f"{role}.DATASETS: {name} is not a file, a folder or the name of a known data set. "
            "If the data has moved, or was in Detectron's catalogue, give its folder or COCO json with --data."
        )
    if is_whole_set(path):
        path = training_file(path) if role == "TRAIN" else validation_file(path) or training_file(path)
    return Source(path, images)


def absolute_data_paths(config: Config) -> Settings:
    """Return the config's data settings with absolute paths.

    If `TEST.DATASETS` is empty, it is filled with the validation files found in the training folders.
    """

    def whole_path(name: str, role: Role) -> str:
        return name if is_catalogued(name) else str(source_of(name, config, role).annotations.absolute())

    tests = config.TEST.DATASETS
    if not tests:
        folders = [
            path for name in config.TRAIN.DATASETS if is_whole_set(path := _path_of(name, config)) and path.exists()
        ]
        tests = tuple(
            str(val) for folder in folders if (val := validation_file(folder)) not in (None, training_file(folder))
        )
    return {
        "TRAIN.DATASETS": tuple(dict.fromkeys(whole_path(name, "TRAIN") for name in config.TRAIN.DATASETS)),
        "TEST.DATASETS": tuple(dict.fromkeys(whole_path(name, "TEST") for name in tests)),
        "IMAGE_DIR": config.IMAGE_DIR and str(expand_home(config.IMAGE_DIR).absolute()),
        "DATA_ROOT": config.DATA_ROOT and str(expand_home(config.DATA_ROOT).absolute()),
    }
