"""The options that mean the same in every command, and the request that they add up to."""

import re
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rcnn_cli import api

if TYPE_CHECKING:
    from rcnn_cli.config.keys import Settings
    from rcnn_cli.config.merge import Request

_KEY = re.compile(r"[A-Z]+(\.[A-Z]+)*[._][A-Z_]{5,}|[A-Z]+_[A-Z_]+")


class ExifReading(StrEnum):
    DISPLAYED = "displayed"
    STORED = "stored"
    STRETCHED = "stretched"


class Splits(StrEnum):
    TRAIN = "train"
    VAL = "val"
    TEST = "test"


class Formats(StrEnum):
    COCO = "coco"
    YOLO = "yolo"


class Precisions(StrEnum):
    AUTO = "auto"
    FP32 = "fp32"
    BF16 = "bf16"
    FP16 = "fp16"


CFG = Option("--cfg", metavar="X", help="A YAML file, a run's folder, or a name from `rcnn config --list`.")

Overrides = Annotated[list[str] | None, Argument(metavar="[KEY VALUE]...", hidden=True)]
Cfg = Annotated[str, CFG]
ModelCfg = Annotated[str | None, Option("--cfg", metavar="X", help="A config. Most weights need none.")]
Data = Annotated[
    list[Path] | None,
    Option(
        "--data",
        metavar="PATH",
        help="A data set's folder, a COCO json, or a YOLO .yaml or .data file. May be repeated.",
    ),
]
Val = Annotated[
    list[Path] | None,
    Option("--val", metavar="PATH", help="The validation data, if --data does not show it. May be repeated."),
]
Split = Annotated[Splits, Option("--split", metavar="|".join(Splits), help="Which part of the data to score.")]
Images = Annotated[
    Path | None, Option("--images", metavar="DIR", help="The image folder, if it is not beside the labels.")
]
Exif = Annotated[
    ExifReading | None,
    Option("--exif", metavar="|".join(ExifReading), help="How the boxes were drawn on rotated photographs."),
]
Output = Annotated[
    Path | None, Option("-o", "--output", metavar="DIR", help="The folder for results.  [default: a new one in runs/]")
]
Device = Annotated[
    str, Option("--device", metavar="auto|cpu|cuda|cuda:N|mps", help="auto takes a GPU if there is one.")
]
Precision = Annotated[
    Precisions,
    Option(
        "--precision",
        metavar="|".join(Precisions),
        help="auto is bf16 or fp16 on a GPU. For a CPU, see TRAIN.BF16_ON_CPU.",
    ),
]
Tile = Annotated[
    int | None,
    Option(
        "--tile",
        min=0,
        metavar="PIXELS",
        help="Work on overlapping tiles of this side, for small objects in large pictures; 0 for none.",
    ),
]
Plain = Annotated[bool, Option("--plain", help="Use plain PyTorch: no custom kernels, no graphs.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]


def settings_of(overrides: Sequence[str] | None, tile: int | None = None) -> "Settings":
    from rcnn_cli.config.parse import read_overrides

    return read_overrides([*(overrides or ()), *([] if tile is None else [f"TILE={tile}"])])


def request_of(cfg: str | None, overrides: Sequence[str] | None, options: "Settings | None" = None) -> "Request":
    return api.request_of(cfg, settings_of(overrides), options)


def split_overrides(words: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """The models and paths that come first, and the overrides that follow them."""
    from rcnn_cli.config.keys import KEYS, SECTIONS

    words = list(words or ())
    for place, word in enumerate(words):
        name = word.partition("=")[0]
        is_meant_as_key = name.upper() in KEYS or name.upper().rpartition(".")[0] in SECTIONS or _KEY.fullmatch(name)
        if name in KEYS or (is_meant_as_key and not Path(word).exists()):
            return words[:place], words[place:]
    return words, []
