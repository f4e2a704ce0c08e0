"""Paths for data sets that have a label file for each image, and so no one file that stands for a split.

`data.yaml#val` or `my_folder#train` takes that file's place, in `DATASETS` and in messages.
"""

from pathlib import Path
from typing import Literal, get_args

PartName = Literal["train", "val", "test", "all"]
PARTS: tuple[PartName, ...] = get_args(PartName)
DESCRIPTION_SUFFIXES = (".yaml", ".yml", ".data")  # Ultralytics' and Darknet's


def part_path(whole: Path, part: PartName) -> Path:
    return Path(f"{whole}#{part}")


def parse_part(path: Path) -> tuple[Path, PartName | None]:
    """Undo `part_path`. Any other path comes back as it is, with None."""
    whole, _, ending = str(path).rpartition("#")
    part = next((part for part in PARTS if part == ending), None)
    return (Path(whole), part) if whole and part and not path.exists() else (path, None)


def is_whole_set(path: Path) -> bool:
    """Return True for a folder or a YOLO description, which hold splits, and False for one split's annotations."""
    return path.is_dir() or path.suffix.lower() in DESCRIPTION_SUFFIXES
