"""Scoring a crowded image in pieces.

The scorer holds the IoU of every detection with every object of an image, which for 20,000 of each is 3.2 GB. But a
detection can only be matched with an object that it overlaps, so each cluster of those can be scored as an image of its
own, with the same outcome.
"""

from dataclasses import replace

import numpy as np

from rcnn_cli.data.dataset import TEXT, Array, Dataset
from rcnn_cli.data.formats.coco_results import Results
from rcnn_cli.data.groups import linked
from rcnn_cli.metrics.coco import Task, image_ids
from rcnn_cli.metrics.overlaps import MATCH, MOST_PAIRS, overlaps


def in_pieces(dataset: Dataset, results: Results, task: Task) -> tuple[Dataset, Results] | None:
    """Split each crowded image into one pseudo-image for each cluster. Return None if no image is crowded.

    Objects and detections keep their order. The evaluator breaks ties in score by image id, which splitting changes, so
    scores are replaced by values that encode the original ranking.
    """
    count = len(dataset.images)
    crowded = np.flatnonzero(dataset.object_counts() * np.bincount(results.images, minlength=count) > MOST_PAIRS)
    if not len(crowded):
        return None
    sources, of_objects, of_results = list(range(count)), dataset.objects.images.copy(), results.images.copy()
    for image in crowded.tolist():
        objects, found = np.flatnonzero(dataset.objects.images == image), np.flatnonzero(results.images == image)
        clusters = _clusters(dataset.with_objects(objects), results[found], task)
        pieces = np.unique(clusters, return_inverse=True)[1]
        of_objects[objects], of_results[found] = np.split(len(sources) + pieces, [len(objects)])
        sources += [image] * (pieces.max() + 1)
    images = replace(dataset.images[np.array(sources)], ids=np.arange(len(sources)).astype(TEXT))
    ranks = np.argsort(np.lexsort((image_ids(dataset)[results.images], -results.scores)))
    return (
        replace(dataset, images=images, objects=replace(dataset.objects, images=of_objects)),
        replace(results, images=of_results, scores=1 - ranks / len(ranks)),
    )


def _clusters(dataset: Dataset, results: Results, task: Task) -> Array:
    """Return a cluster id for each of one image's objects, followed by one for each of its detections."""
    near, count = overlaps(dataset, results, task), len(dataset.objects)
    near = near[near.ious >= MATCH]
    return linked(np.arange(count + len(results)), count + near.detections, near.objects)
