"""Checksums of data sets, by which a run notices that its data is no longer the same."""

import hashlib
from collections.abc import Iterable

import numpy as np

from rcnn_cli.data.dataset import Array, Dataset
from rcnn_cli.data.formats.coco import normalised_id
from rcnn_cli.messages import counted


def fingerprint(dataset: Dataset) -> str:
    """Return a summary and checksum of the images and annotations that does not depend on where they are stored."""
    images, objects = dataset.images, dataset.objects
    categories = sorted((name, str(normalised_id(id)).removesuffix(".0")) for id, name in dataset.categories)
    more = (images.contents, objects.areas, images.is_federated, *images.absent.flat(), *images.incomplete.flat())
    return _described(dataset, (dataset.classes, categories), more)


def coarse_fingerprint(dataset: Dataset) -> str:
    """Return the fingerprint used by older runs, which stored no split.

    It omits orientation, areas and category ids.
    """
    return _described(dataset, dataset.classes, ())


def _described(dataset: Dataset, names: object, more: Iterable[Array]) -> str:
    images, objects = dataset.images, dataset.objects
    digest = hashlib.sha256(repr(names).encode())
    for column in (
        *(images.digests, images.sizes, images.upright, images.box_scales),
        *(objects.images, objects.labels, objects.boxes_xywh, objects.is_crowd),
        *(objects.masks.values, objects.keypoints, images.proposals.values, *more),
    ):
        digest.update(np.ascontiguousarray(column).data)
    return f"{counted(len(images), 'image')}, {counted(len(objects), 'box')}, checksum {digest.hexdigest()[:16]}"
