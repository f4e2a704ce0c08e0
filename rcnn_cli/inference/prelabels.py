"""Detections as a labelled data set, for a person to correct. The images that most need it come first."""

import os
from collections import Counter
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.convert.outlines import traced
from rcnn_cli.data.convert.parts import Part, Record
from rcnn_cli.data.convert.write import CVAT_FILE, WRITERS, WRITTEN, Format, write_files
from rcnn_cli.data.dataset import Array
from rcnn_cli.data.formats.coco_results import SURE_POINT
from rcnn_cli.data.images.decode import DecodedImage
from rcnn_cli.data.segmentation import extent_xywh
from rcnn_cli.inference.inputs import MARK, Page
from rcnn_cli.inference.prediction import Prediction
from rcnn_cli.inference.predictor import Predictor
from rcnn_cli.inference.sources import Source
from rcnn_cli.messages import InputError
from rcnn_cli.report.spreadsheet import as_text, write_csv

DATASET, REVIEW = "dataset", "review.csv"
PRELABELS = (REVIEW, *(f"{DATASET}/{name}" for name in WRITTEN))
_TOLERANCE = 0.75  # pixels; an outline with a point at every step of the pixel grid could not be edited


def doubt(scores: Array, threshold: float) -> float:
    """The share of an image's pre-labels that can be expected to need mending, taking each score as a probability.

    That is one less their expected F1, with half a right one added so that an empty image is in no doubt.
    """
    kept, dropped = scores[scores >= threshold], scores[scores < threshold]
    mistakes = (1 - kept).sum() + dropped.sum()
    return float(mistakes / (mistakes + 2 * kept.sum() + 1))


def require_apart(pages: list[Page], folder: Path) -> None:
    target = (folder / DATASET).resolve()
    if any(parent.resolve().is_relative_to(target) for parent in {page.path.parent for page in pages}):
        raise InputError(f"The data set would be written over the images in {target}. Give another folder with -o.")


class _Labelled(NamedTuple):
    doubt: float
    path: Path  # what it is named after
    file: Path  # where its picture is
    size: tuple[int, int]
    annotations: list[Record]


class PreLabels:
    def __init__(self, format: Format, predictor: Predictor, scratch: Path) -> None:
        """The pages of a file are kept in `scratch` until all is written."""
        self.format, self.scratch = format, scratch
        self.categories = dict(zip(predictor.classes, predictor.category_ids))
        options = predictor.config.KRCNN
        lines = [[start + 1, end + 1] for start, end in options.SKELETON]
        skeleton = {"keypoints": list(options.NAMES), "skeleton": lines, "flip_idx": list(options.FLIP_IDX)}
        self.skeleton = skeleton if predictor.keypoint_names else {}
        self.images: list[_Labelled] = []

    def add(self, page: Page, source: Source, found: Prediction, threshold: float) -> None:
        """`found` includes what scores under `threshold`, since that shows how sure the model is."""
        kept = found[found.scores >= threshold]
        boxes = np.hstack([kept.boxes[:, :2], kept.boxes[:, 2:] - kept.boxes[:, :2]]).astype(float).round(2).tolist()
        annotations: list[Record] = [
            {"category_id": self.categories[name], "bbox": box, "score": round(score, 4)}
            for name, box, score in zip(kept.names, boxes, kept.scores.tolist())
        ]
        for annotation, (left, top, pixels) in zip(annotations, kept.mask_patches()):
            annotation["segmentation"] = [each.ravel().tolist() for each in traced(pixels, left, top, _TOLERANCE)]
            if self.format == "yolo" and annotation["segmentation"] and not self.skeleton:  # a line holds only that
                annotation["bbox"] = extent_xywh(annotation["segmentation"])
        for annotation, points in zip(annotations, () if kept.keypoints is None else kept.keypoints.tolist()):
            visible = [(round(x, 2), round(y, 2), 2 if sure >= SURE_POINT else 1) for x, y, sure in points]
            annotation["keypoints"] = [number for point in visible for number in point]
        path = file = Path(os.path.abspath(page.path))  # noqa: PTH100 (a link keeps its own name)
        if isinstance(source, DecodedImage):
            file = _saved(source, self.scratch / str(len(self.images)))
            path = path.with_name(f"{path.stem}.frame{page.frame}{file.suffix}")
        self.images.append(_Labelled(doubt(found.scores, threshold), path, file, found.size, annotations))

    def write(self, folder: Path) -> list[str]:
        """Write `dataset/` and `review.csv`. Return the images' names in that data set, the most doubtful first."""
        images = sorted(self.images, key=lambda image: (-image.doubt, image.path))
        paths = _distinct([image.path for image in images], is_flat=self.format == "yolo")
        file = {
            "images": [{"id": id, "width": it.size[0], "height": it.size[1]} for id, it in enumerate(images, 1)],
            "annotations": [{"image_id": id} | each for id, it in enumerate(images, 1) for each in it.annotations],
            "categories": [{"id": id, "name": name} | self.skeleton for name, id in self.categories.items()],
        }
        files = WRITERS[self.format]([Part.of("all", file, paths, folder / DATASET)], findings := Findings())
        findings.report()
        if self.format == "coco":  # Datumaro, which CVAT imports with, finds only this layout
            files = {
                CVAT_FILE if name == "all.json" else name.replace("images/", "images/default/", 1): content
                for name, content in files.items()
            }
        names = {str(path): name for name, path in files.items() if isinstance(path, Path)}
        copies = {names[path]: image.file for path, image in zip(paths, images)}
        write_files(files | copies, folder / DATASET)
        (folder / DATASET / MARK).touch()
        rows = [[as_text(names[path]), round(it.doubt, 4), len(it.annotations)] for path, it in zip(paths, images)]
        write_csv(folder / REVIEW, ("file_name", "doubt", "objects"), rows)
        return [names[path] for path in paths]


def _saved(page: DecodedImage, stem: Path) -> Path:
    """Save one page of a file, with no loss. One of deep grey keeps its levels."""
    if page.levels is not None and page.levels.shape[2] == 1:
        Image.fromarray(page.levels[..., 0]).save(file := stem.with_suffix(".tif"))
    else:
        page.image.save(file := stem.with_suffix(".png"), compress_level=1)
    return file


def _distinct(paths: list[Path], is_flat: bool) -> list[str]:
    """Datumaro takes a YOLO set's subfolders for splits. So those go, and namesakes get their folder's name."""
    counts, taken = Counter(path.name for path in paths), dict[str, None]()
    for path in paths:
        if is_flat:
            path = Path(os.sep, path.name if counts[path.name] == 1 else f"{path.parent.name}_{path.name}")
        spellings = (path.with_stem(f"{path.stem}_{number}") if number > 1 else path for number in count(1))
        taken[next(name for name in map(str, spellings) if name not in taken)] = None
    return list(taken)
