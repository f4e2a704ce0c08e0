"""Detections on a whole data set, and the rows that COCO's results file has for them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from rcnn_cli.data.dataset import Array, Dataset, Id, Table
from rcnn_cli.data.segmentation import Rle

DETECTIONS = "detections.json"
SURE_POINT = 0.2  # the confidence from which a keypoint is taken to be visible


@dataclass(frozen=True)
class Results(Table):
    images: Array  # rows of the data set's `Images`
    labels: Array
    boxes_xywh: Array  # in the annotation file's coordinates
    scores: Array
    areas: Array  # these decide which size range (small, medium, large) a false positive counts in
    masks: Array  # the `counts` of a compressed RLE whose size is that in `Images.mask_sizes`, or empty text
    keypoints: Array  # [N, J, 3] as x, y and a confidence; J is 0 if there are none

    def __len__(self) -> int:
        return len(self.scores)

    def ranks(self, groups: Array) -> Array:
        """Return each detection's rank by score, 0 for the best, among those with the same value in `groups`."""
        order = np.lexsort((-self.scores, groups))
        ranks = np.empty(len(order), np.int64)
        ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
        return ranks

    def rles(self, image_sizes: Array) -> list[dict[str, Any]]:
        sizes = image_sizes.round().astype(int)[self.images, ::-1].tolist()
        return [{"size": size, "counts": counts} for size, counts in zip(sizes, self.masks.tolist())]


class Result(msgspec.Struct, gc=False, omit_defaults=True):
    image_id: Id
    category_id: Id
    score: float
    bbox: tuple[float | None, ...] | None = None
    segmentation: Rle | list[list[float]] | None = None
    keypoints: list[float] | None = None


def result_rows(
    results: Results, image_ids: Sequence[Id], category_ids: Sequence[Id | None], image_sizes: Array
) -> list[Result]:
    """Convert `results` to the rows of a COCO results file.

    `category_ids[label - 1]` is a label's category id, and a class whose id is None is left out. `image_sizes` [I, 2]
    is each image's width and height.
    """
    columns = (results.images.tolist(), results.labels.tolist(), results.scores.tolist(), results.boxes_xywh.tolist())
    masks: Sequence[Any] = results.rles(image_sizes) if results.masks.any() else [None] * len(results)
    points = results.keypoints.reshape(len(results), 3 * results.keypoints.shape[1]).tolist()
    return [
        Result(image_ids[image], category, score, box, mask, numbers or None)
        for image, label, score, box, mask, numbers in zip(*columns, masks, points)
        if (category := category_ids[label - 1]) is not None
    ]


def encode_results(results: Results, dataset: Dataset) -> bytes:
    """Encode `results` as COCO results JSON, with the annotation file's ids and its order of keypoints."""
    if dataset.file_keypoints:
        results = replace(
            results, keypoints=results.keypoints[:, list(map(dataset.skeleton.names.index, dataset.file_keypoints))]
        )
    by_name = dataset.category_ids()
    category_ids = [by_name.get(name) for name in dataset.classes]
    return msgspec.json.encode(
        result_rows(results, dataset.images.own_ids(), category_ids, dataset.images.annotated_sizes)
    )
