"""How well `suspects.csv` finds label mistakes that were made on purpose, beside cleanlab on the same detections.

python experiments/label_noise.py corrupt DATA DIRTY
rcnn train --data DIRTY -o RUN && rcnn eval RUN --split train -o SCORED
python experiments/label_noise.py measure DIRTY SCORED    # needs cleanlab
"""

import csv
import json
import sys
from pathlib import Path

import numpy as np
from hotcoco import mask

KINDS = ("wrong_class", "missing", "loose_box", "spurious")
SHARE = 0.05  # of the labels, for each kind


def ious(box, others):
    return np.asarray(mask.iou(np.array([box], float), np.array(others, float), [0] * len(others)))[0]


def loosened(box, rng):
    """Each edge is moved, until the IoU with the true box is from 0.3 to 0.6."""
    x, y, width, height = box
    while True:
        left, top, right, bottom = rng.normal(0, 0.25, 4) * [width, height, width, height]
        moved = [x + left, y + top, width + right - left, height + bottom - top]
        if min(moved[2:]) > 0 and 0.3 <= ious(moved, [box])[0] <= 0.6:
            return moved


def stray(box, image, others, rng):
    """A box of the same size somewhere else: the first of 100 tries that is clear of all objects, or the clearest."""
    tries = [[*(rng.random(2) * ([image["width"], image["height"]] - np.array(box[2:]))), *box[2:]] for _ in range(100)]
    return min(tries, key=lambda each: max(0.1, ious(each, others).max()))


def corrupt(data, dirty):
    data, dirty, rng = Path(data).resolve(), Path(dirty), np.random.default_rng(0)
    coco = json.loads((data / "train.json").read_text())
    images, classes = {image["id"]: image for image in coco["images"]}, [each["id"] for each in coco["categories"]]
    clean = coco["annotations"]
    rows, mistakes = [dict(row) for row in clean], []
    chosen = rng.permutation(len(rows))[: len(KINDS) * round(SHARE * len(rows))].reshape(len(KINDS), -1)
    for kind, places in zip(KINDS, chosen):
        for row in (rows[place] for place in places):
            if kind == "wrong_class":
                row["category_id"] = int(rng.choice([id for id in classes if id != row["category_id"]]))
            elif kind == "loose_box":
                row["bbox"] = loosened(row["bbox"], rng)
            elif kind == "spurious":
                others = [each["bbox"] for each in clean if each["image_id"] == row["image_id"]]
                row = row | {"id": len(rows) + 1, "bbox": stray(row["bbox"], images[row["image_id"]], others, rng)}
                rows.append(row)
            else:
                row["is_removed"] = True
            mistakes.append({"kind": kind, "file_name": images[row["image_id"]]["file_name"], "bbox": row["bbox"]})
    dirty.mkdir()
    (dirty / "images").symlink_to(data / "images")
    (dirty / "val.json").symlink_to(data / "val.json")
    kept = [row for row in rows if "is_removed" not in row]
    (dirty / "train.json").write_text(json.dumps(coco | {"annotations": kept}))
    (dirty / "mistakes.txt").write_text(json.dumps(mistakes))


def cleanlabs(coco, detections):
    """Its ways of scoring the images, for each kind: by default, and with other thresholds, which suit lower scores.

    It has no kind for spurious labels, which get the overall score and that of badly placed boxes.
    """
    from cleanlab.object_detection import rank

    classes = [each["id"] for each in coco["categories"]]
    labels, predictions = [], []
    for image in coco["images"]:
        truth = [row for row in coco["annotations"] if row["image_id"] == image["id"]]
        found = [row for row in detections if row["image_id"] == image["id"]]
        corners = [[x, y, x + w, y + h] for x, y, w, h in (row["bbox"] for row in truth + found)]
        numbers = np.array([classes.index(row["category_id"]) for row in truth], int)
        labels.append({"bboxes": np.array(corners[: len(truth)], "f").reshape(-1, 4), "labels": numbers})
        scored = np.array([[*box, row["score"]] for box, row in zip(corners[len(truth) :], found)], "f").reshape(-1, 5)
        predictions.append(np.empty(len(classes), object))
        for place, id in enumerate(classes):
            predictions[-1][place] = scored[[row["category_id"] == id for row in found]]
    overall = 1 - rank.get_label_quality_scores(labels, predictions, verbose=False)
    of_boxes = {
        "wrong_class": (rank.compute_swap_box_scores, "high_probability_threshold"),
        "missing": (rank.compute_overlooked_box_scores, "high_probability_threshold"),
        "loose_box": (rank.compute_badloc_box_scores, "low_probability_threshold"),
    }
    by_kind = {
        kind: [
            1 - rank.pool_box_scores_per_image(score(labels=labels, predictions=predictions, **{name: threshold}))
            for threshold in (None, 0.3, 0.5, 0.7, 0.8)
        ]
        for kind, (score, name) in of_boxes.items()
    }
    return {kind: [*by_kind.get(kind, by_kind["loose_box"]), overall] for kind in KINDS}


def measure(dirty, scored):
    from sklearn.metrics import average_precision_score

    coco, mistakes = (json.loads(Path(dirty, name).read_text()) for name in ("train.json", "mistakes.txt"))
    with Path(scored, "suspects.csv").open(encoding="utf-8-sig") as file:
        suspects = list(csv.DictReader(file))
    theirs = cleanlabs(coco, json.loads(Path(scored, "detections.json").read_text()))
    names = [image["file_name"] for image in coco["images"]]
    print("kind: real among its first 100; average precision over images: ours, cleanlab's best, chance")
    for kind in KINDS:
        made, listed = ([row for row in rows if row["kind"] == kind] for rows in (mistakes, suspects))
        real = sum(
            any(
                each["file_name"] == row["file_name"]
                and ious([row[side] for side in ("x", "y", "width", "height")], [each["bbox"]])[0] >= 0.5
                for each in made
            )
            for row in listed[:100]
        )
        has_mistake = np.isin(names, [row["file_name"] for row in made])
        ours = [max((float(row["score"]) for row in listed if row["file_name"] == name), default=0) for name in names]
        ways = [ours], theirs[kind], [[0] * len(names)]
        figures = [max(average_precision_score(has_mistake, scores) for scores in some) for some in ways]
        print(f"{kind}: {real};", ", ".join(f"{figure:.3f}" for figure in figures))


if __name__ == "__main__":
    {"corrupt": corrupt, "measure": measure}[sys.argv[1]](*sys.argv[2:])
