"""How often the 95% intervals hold the true value. A results file's images are the population, and its AP the truth.

python experiments/interval_coverage.py ANNOTATIONS RESULTS TRIALS IMAGES...
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.dataset import TEXT
from rcnn_cli.data.formats.coco import read_coco
from rcnn_cli.data.formats.coco_results_reader import ResultsFile
from rcnn_cli.data.groups import rows_by
from rcnn_cli.evaluation.comparison import difference
from rcnn_cli.metrics.summary import score_detections


def rival(results, rng):
    """Another model: the same detections, with noise on their scores and boxes."""
    boxes = results.boxes_xywh + rng.normal(0, 0.03, (len(results), 4)) * np.tile(results.boxes_xywh[:, 2:], 2)
    return replace(results, boxes_xywh=boxes, scores=results.scores * rng.uniform(0.7, 1, len(results)))


def of_images(table, images, count):
    by_image = rows_by(table.images, count)
    rows = [by_image[image] for image in images]
    return replace(table[np.concatenate(rows)], images=np.repeat(np.arange(len(images)), list(map(len, rows))))


def coverage(dataset, results, size, trials):
    """The share of samples of `size` images whose interval holds the true AP, and the true difference."""
    rng, count = np.random.default_rng(0), len(dataset.images)
    models = results, rival(results, rng)
    a, b = (score_detections(dataset, each, 100, False).figures["bbox"]["AP"] for each in models)
    held = []
    for _ in range(trials):
        drawn = rng.integers(count, size=size)
        images = replace(dataset.images[drawn], ids=np.arange(size).astype(TEXT))
        sample = replace(dataset, images=images, objects=of_images(dataset.objects, drawn, count))
        scores = [score_detections(sample, of_images(each, drawn, count), 100, False) for each in models]
        intervals = scores[0].figures["bbox"]["interval"], difference(*scores, "bbox")
        held.append([ends["low"] <= truth <= ends["high"] for ends, truth in zip(intervals, (a, b - a))])
    return np.mean(held, 0)


if __name__ == "__main__":
    annotations, found, trials, *sizes = sys.argv[1:]
    dataset = read_coco(Path(annotations), Findings())
    results = ResultsFile(Path(found)).on(dataset, Findings(), False)
    for size in sizes:
        print(
            "{} images: AP {:.1%}, difference {:.1%}".format(size, *coverage(dataset, results, int(size), int(trials)))
        )
