"""`rcnn predict`'s detections.json, written as they come, so that memory stays level over a long video."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import msgspec
import numpy as np

from rcnn_cli.data.formats.coco_results import result_rows
from rcnn_cli.files.atomic import atomic_write
from rcnn_cli.inference.prediction import Prediction
from rcnn_cli.inference.predictor import Predictor
from rcnn_cli.messages import counted, log

Row = dict[str, Any]


class DetectionsFile:
    def __init__(self, file: TextIO, predictor: Predictor) -> None:
        self.file, self.predictor = file, predictor
        self.images = self.full_images = 0  # the second are those that reached the limit on detections
        self.by_class = Counter[str]()
        self.highest_score = 0.0

    def add(self, found: Prediction, place: Row) -> None:
        """Write COCO's rows, each of which also has its class's name and `place`: its `image_id`, file and frame."""
        rows = result_rows(found.as_results(), [place["image_id"]], self.predictor.category_ids, np.array([found.size]))
        named = [place | {"category_id": row.category_id, "name": name} for row, name in zip(rows, found.names)]
        lines = [json.dumps(start | msgspec.to_builtins(row), ensure_ascii=False) for start, row in zip(named, rows)]
        self.file.write("," * bool(lines and self.by_class) + ",".join(f"\n{line}" for line in lines))
        self.by_class.update(found.names)
        self.images += 1
        self.full_images += len(found) == self.predictor.config.TEST.DETECTIONS_PER_IM
        self.highest_score = max(self.highest_score, found.highest_score)


@contextmanager
def detections_file(path: Path, predictor: Predictor) -> Iterator[DetectionsFile]:
    """If the user interrupts the work, the file is still finished, with what was found so far."""
    interruption = None
    with atomic_write(path) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write("[")
        detections = DetectionsFile(file, predictor)
        try:
            yield detections
        except KeyboardInterrupt as error:
            if not detections.images:
                raise
            interruption = error
        file.write("\n]\n")
    if interruption:
        log.info(f"Interrupted. {path} has the detections of the first {counted(detections.images, 'image')}.")
        raise interruption
