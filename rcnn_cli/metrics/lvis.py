"""LVIS's rules (Gupta et al. 2019), as changes to the data after which COCO's scorer gives LVIS's figures.

LVIS looked for only some classes in each image. A detection of any other class is neither right nor wrong, and nor is
an unmatched detection of a class that is marked as not exhaustively annotated.
"""

from dataclasses import replace

import msgspec
import numpy as np

from rcnn_cli.data.dataset import TEXT, Array, Dataset, Objects, Ragged
from rcnn_cli.data.formats.coco_results import Results

_DETECTIONS = 300  # per image, over all classes
_FAR = 1e6  # pixels


def detection_limit(dataset: Dataset, limit: int) -> int:
    return max(limit, _DETECTIONS) if dataset.images.is_federated.any() else limit


def is_judged(dataset: Dataset, results: Results, limit: int) -> Array:
    """Return a mask of the detections that count: in their image's top `limit`, and of a class looked for there."""
    images, objects, width = dataset.images, dataset.objects, len(dataset.classes) + 1
    if not images.is_federated.any():
        return np.ones(len(results), bool)
    absent, rows = images.absent.flat()
    looked_for = np.concatenate([objects.images * width + objects.labels, rows * width + absent])
    counts = np.isin(results.images * width + results.labels, looked_for) & (results.ranks(results.images) < limit)
    return np.asarray(counts | ~images.is_federated[results.images])


def with_ignore_regions(dataset: Dataset) -> Dataset:
    """Append a crowd region over the whole image for each class that is not exhaustively annotated in that image.

    COCO's scorer ignores a detection that matches nothing but a crowd.
    """
    labels, images = dataset.images.incomplete.flat()
    labels, images = labels[labels > 0], images[labels > 0]
    if not (count := len(labels)):
        return dataset
    image_sizes = dataset.images.mask_sizes[images].tolist()
    masks = [
        msgspec.json.encode({"size": [height, width], "counts": [0, height * width]}) for width, height in image_sizes
    ]
    regions = Objects(
        ids=np.zeros(count, TEXT),
        images=images,
        labels=labels,
        boxes_xywh=np.tile([-_FAR, -_FAR, 2 * _FAR, 2 * _FAR], (count, 1)),
        areas=np.ones(count),
        is_crowd=np.ones(count, bool),
        is_ignored=np.zeros(count, bool),
        masks=Ragged.of(np.frombuffer(b"".join(masks), np.uint8), [len(mask) for mask in masks]),
        is_difficult=np.zeros(count, bool),
        places=np.full(count, -1),
        keypoints=np.zeros((count, *dataset.objects.keypoints.shape[1:])),
    )
    return replace(dataset, objects=Objects.joined([dataset.objects, regions]))


def by_frequency(dataset: Dataset, per_class: dict[str, dict[str, float | None]]) -> dict[str, float | None]:
    """`APr`, `APc` and `APf`: the mean AP of the rare, the common and the frequent classes."""
    figures = {}
    for kind in "rcf" if dataset.frequencies else "":
        scores = [row["AP"] for name, row in per_class.items() if dataset.frequencies.get(name) == kind]
        defined = [score for score in scores if score is not None]
        figures[f"AP{kind}"] = sum(defined) / len(defined) if defined else None
    return figures
