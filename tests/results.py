"""Annotations with detections of them, and scoring those as files."""

import numpy as np

from tests.scenes import save
from tests.support import small_coco


def score(rcnn, coco, detections, *arguments, status=0):
    files = ["--detections", save("found.json", detections), "--data", save("truth.json", coco)]
    return rcnn("eval", *files, "--json", "-o", "out", *arguments, status=status)


def outline(box):
    x, y, width, height = box
    return [[x, y, x + width, y, x + width, y + height, x, y + height]]


def random_case(seed, images, objects, classes):
    """With masks, near misses, wrong classes and equal scores."""
    rng = np.random.default_rng(seed)
    boxes = np.concatenate([rng.integers(0, 250, (images, objects, 2)), rng.integers(8, 60, (images, objects, 2))], 2)
    coco, detections = small_coco(boxes, (320, 320), names=[f"c{label}" for label in range(classes)]), []
    for row in coco["annotations"]:
        row |= {"segmentation": outline(row["bbox"]), "area": row["bbox"][2] * row["bbox"][3], "iscrowd": 0}
        for _ in range(rng.integers(3)):
            box = (row["bbox"] + rng.integers(-4, 8, 4)).tolist()
            label = row["category_id"] if rng.random() < 0.6 else int(rng.integers(1, classes + 1))
            found = {"bbox": box, "segmentation": outline(box), "category_id": label, "score": round(rng.random(), 2)}
            detections.append(found | {"image_id": row["image_id"]})
    return coco, detections
