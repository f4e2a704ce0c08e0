"""What `rcnn eval` is asked for, whether it scores a model or a file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rcnn_cli.data.file_names import SplitName


class ScoringOptions(NamedTuple):
    data: Sequence[Path]  # empty for the config's own
    run: str | None  # the model or config that was named, which may be a run's and so bring its split
    split: SplitName
    official: bool
    threshold: float | None  # where precision and recall are taken; None for the best F1
