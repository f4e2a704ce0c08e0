"""Time the work that needs no model, on generated files of COCO's size, beside pycocotools."""

import argparse
import contextlib
import io
import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import msgspec
import numpy as np


def annotations(images, rng):
    """About 7.3 objects an image, each with a polygon of 24 points."""
    count = round(7.29 * images)
    boxes = np.hstack([rng.uniform(0, 300, (count, 2)), np.exp(rng.uniform(2, 5.1, (count, 2)))]).round(2)
    outlines = (boxes[:, None, :2] + boxes[:, None, 2:] * rng.random((count, 24, 2))).round(2).reshape(count, -1)
    columns = zip(
        rng.integers(images, size=count).tolist(), rng.integers(80, size=count).tolist(), boxes.tolist(), outlines
    )
    return {
        "info": {},
        "images": [{"id": id, "file_name": f"{id:012}.jpg", "width": 640, "height": 480} for id in range(images)],
        "categories": [{"id": id, "name": f"class {id}"} for id in range(80)],
        "annotations": [
            {
                "id": id,
                "image_id": image,
                "category_id": label,
                "bbox": box,
                "area": box[2] * box[3],
                "iscrowd": 0,
                "segmentation": [outline.tolist()],
            }
            for id, (image, label, box, outline) in enumerate(columns, 1)
        ],
    }


def write_files(folder):
    rng = np.random.default_rng(0)
    train, val = annotations(118_000, rng), annotations(5000, rng)
    found = [
        {key: row[key] for key in ("image_id", "category_id")}
        | {"bbox": (row["bbox"] * rng.uniform(0.8, 1.2, 4)).round(2).tolist(), "score": rng.random()}
        for row in val["annotations"] * 2
    ]
    found += [
        {"image_id": place % 5000, "category_id": row["category_id"], "bbox": row["bbox"], "score": rng.random() / 3}
        for place, row in enumerate(train["annotations"][: 500_000 - len(found)])
    ]
    for name, content in (("train", train), ("val", val), ("found", found)):
        (folder / f"{name}.json").write_bytes(msgspec.json.encode(content))


def resident_megabytes():
    status = Path("/proc/self/statm")
    return int(status.read_text().split()[1]) * 4096 / 1e6 if status.exists() else float("nan")


def read(path, ours):
    """The seconds that it takes, and the memory that is held afterwards."""
    from pycocotools.coco import COCO

    from rcnn_cli.config.merge import build
    from rcnn_cli.data.checks.boxes import check_boxes, for_training
    from rcnn_cli.data.checks.findings import Findings
    from rcnn_cli.data.formats.coco import read_coco

    before, start, findings = resident_megabytes(), time.perf_counter(), Findings()
    with contextlib.redirect_stdout(io.StringIO()):
        _held = (
            for_training(check_boxes(read_coco(path, findings), findings), build(), findings) if ours else COCO(path)
        )
    return f"{time.perf_counter() - start:.1f} s, {resident_megabytes() - before:,.0f} MB held"


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def python(*arguments, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return f"{min(times):.2f} s"


OFFICIAL = """
import sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
truth = COCO(sys.argv[1])
scorer = COCOeval(truth, truth.loadRes(sys.argv[2]), "bbox")
scorer.evaluate(), scorer.accumulate(), scorer.summarize()
"""


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        train, val, found, out = (Path(scratch, name) for name in ("train.json", "val.json", "found.json", "out"))
        alone(write_files, Path(scratch))
        rcnn = ("-m", "rcnn_cli")
        print("--help:", python(*rcnn, "--help", repeats=5), "; config:", python(*rcnn, "config", repeats=5))
        print("  importing torch:", python("-c", "import torch", repeats=3))
        print("inspect-anchors, 5,000 images:", python(*rcnn, "inspect-anchors", "--data", val, "-o", out))
        print("Reading and checking 118,000 images' annotations:", alone(read, train, True))
        print("  pycocotools:", alone(read, train, False))
        print(
            "Scoring 500,000 detections, with the report:",
            python(*rcnn, "eval", "--detections", found, "--data", val, "-o", out),
        )
        print("  pycocotools:", python("-c", OFFICIAL, val, found))


if __name__ == "__main__":
    main()
