"""What `rcnn predict` writes."""

import os
import re
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import numpy as np

from rcnn_cli.data.convert.write import Format
from rcnn_cli.data.formats.coco_results import DETECTIONS, result_rows
from rcnn_cli.files.atomic import write_json
from rcnn_cli.inference.inputs import MARK, Page, sources_of
from rcnn_cli.inference.prediction import Prediction
from rcnn_cli.inference.predictor import Predictor
from rcnn_cli.inference.prelabels import DATASET, PreLabels
from rcnn_cli.inference.sources import Source
from rcnn_cli.messages import InputError, counted, first_few, log
from rcnn_cli.progress import Progress
from rcnn_cli.report.drawing import save_image

PICTURES = "pictures"


def picture_names(pages: list[Page], results: Path) -> list[str]:
    """Where in `results` each page is drawn: under a name like its own, but safe on any system and unlike the rest."""
    drawn = results / PICTURES
    is_foreign = drawn.is_dir() and any(drawn.iterdir()) and not (drawn / MARK).exists()
    if is_foreign or drawn.resolve() in {folder.resolve() for folder in {page.path.parent for page in pages}}:
        raise InputError(f"The pictures would be written over the files in {drawn}. Give another folder with -o.")
    stems = [
        re.sub(r"[^\w-]+", "_", path.stem)[:50] + ("" if frame is None else f".frame{frame}") for path, frame in pages
    ]
    counts = Counter(stem.casefold() for stem in stems)
    unique = [stem if counts[stem.casefold()] == 1 else f"{stem}.{place}" for place, stem in enumerate(stems, 1)]
    return [f"{PICTURES}/{stem}.jpg" for stem in unique]


def predict_files(
    predictor: Predictor, pages: list[Page], threshold: float, folder: Path, names: list[str], format: Format | None
) -> dict[str, Any]:
    """Write the detections, and draw each page under its name in `names`, unless that is empty.

    With a `format`, also write them as a data set.
    """
    started = time.perf_counter()
    rows: dict[int, list[dict[str, Any]]] = {}
    highest_score = 0.0
    drawing: deque[Future[None]] = deque()
    with (
        TemporaryDirectory(prefix=".partial-", dir=folder) as scratch,
        ThreadPoolExecutor(min(8, max(1, (os.cpu_count() or 1) - 1))) as pool,
    ):
        prelabels = format and PreLabels(format, predictor, Path(scratch))
        for place, source, found in _predictions(predictor, pages, min(threshold, predictor.least_score)):
            if prelabels:
                prelabels.add(pages[place], source, found, threshold)
            found = found[found.scores >= threshold]
            rows[place] = _rows(found, place + 1, pages[place], predictor)
            highest_score = max(highest_score, found.highest_score)
            if names:
                drawing.append(pool.submit(_draw, found, source, folder / names[place]))
            while len(drawing) > 32:
                drawing.popleft().result()
        for drawn in drawing:
            drawn.result()
        review = {"dataset": str(folder / DATASET), "least_sure": prelabels.write(folder)} if prelabels and rows else {}
    damaged = list(dict.fromkeys(str(page.path) for place, page in enumerate(pages) if place not in rows))
    if not rows:
        raise InputError(f"No image could be read: {first_few(damaged)}.")
    _warn_of_stale_pictures(folder, {folder / names[place] for place in rows if names})
    _warn_of_limit(predictor, [len(some) for some in rows.values()])
    detections = [row for place in sorted(rows) for row in rows[place]]
    write_json(folder / DETECTIONS, detections)
    return {
        "file": str(folder / DETECTIONS),
        "images": len(rows),
        "threshold": threshold,
        "detections": len(detections),
        "by_class": dict(Counter(row["name"] for row in detections).most_common()),
        "highest_score": highest_score,
        "damaged": damaged,
        "images_per_second": len(rows) / (time.perf_counter() - started),
        **review,
    }


def _predictions(predictor: Predictor, pages: list[Page], threshold: float) -> Iterator[tuple[int, Source, Prediction]]:
    """For each page that can be read, in no fixed order: its place, its image and what was found."""
    sent: dict[int, tuple[int, Source]] = {}  # by its number among those that the detector was given

    def sources() -> Iterator[Source]:
        for number, (place, source) in enumerate(sources_of(pages, predictor.config.PIXEL_RANGE)):
            sent[number] = place, source
            yield source

    with Progress("detecting", len(pages), "image") as progress:
        for number, outcome in predictor.outcomes(sources(), threshold):
            progress.advance()
            place, source = sent.pop(number)
            if isinstance(outcome, InputError):
                log.warning(str(outcome))
            else:
                yield place, source, outcome


def _warn_of_stale_pictures(folder: Path, drawn: set[Path]) -> None:
    if stale := [path.name for path in (folder / PICTURES).glob("*.jpg") if path not in drawn]:
        log.warning(f"{folder / PICTURES} also holds {counted(len(stale), 'picture')} from before: {first_few(stale)}.")


def _warn_of_limit(predictor: Predictor, counts: list[int]) -> None:
    limit = predictor.config.TEST.DETECTIONS_PER_IM
    if not (predictor.config.MODEL.RPN_ONLY or predictor.config.is_tiled) and (full := counts.count(limit)):
        log.warning(
            f"{counted(full, 'image')} reached the limit of {counted(limit, 'detection')}, and may hold more objects. "
            f"To find them, add TEST.DETECTIONS_PER_IM {4 * limit}."
        )


def _rows(found: Prediction, image_id: int, page: Page, predictor: Predictor) -> list[dict[str, Any]]:
    """COCO's rows, each of which also names its file and its class."""
    rows = result_rows(found.as_results(), [image_id], predictor.category_ids, np.array([found.size]))
    place = {"image_id": image_id, "file_name": str(page.path)} | ({} if page.frame is None else {"frame": page.frame})
    return [
        place | {"category_id": row.category_id, "name": name} | msgspec.to_builtins(row)
        for row, name in zip(rows, found.names)
    ]


def _draw(found: Prediction, source: Source, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    target.with_name(MARK).touch()
    try:
        save_image(target, found.drawn_on(source))
    except InputError as error:  # it has changed since it was read
        log.warning(f"{error} It is not drawn.")
