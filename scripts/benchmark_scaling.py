"""Time `check`, `dump-blobs` and `predict` on few and many generated photographs, with their peak memory.

The network is the demo's, so that the time is the command's own and not the model's. Start-up is included.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from rcnn_cli.commands.output import print_table

COCO_SIZES = [(640, 480)] * 4 + [(640, 427)] * 4 + [(480, 640), (427, 640), (500, 375), (640, 360), (612, 612)]
PYTHON = (
    "import sys, pathlib, rcnn_cli; rcnn_cli.load(sys.argv[1]).predict(sorted(pathlib.Path(sys.argv[2]).iterdir()))"
)


def write_photographs(folder, count, rng, sizes=COCO_SIZES):
    """With about COCO's sizes, bytes a pixel and boxes an image, and its 80 classes. val.json lists them too."""
    (folder / "images").mkdir(parents=True)
    images, annotations = [], []
    for id in range(count):
        size = sizes[rng.integers(len(sizes))]
        grain = rng.integers(256, size=(size[1] // 6, size[0] // 6, 3), dtype=np.uint8)
        Image.fromarray(grain).resize(size, Image.Resampling.BILINEAR).save(folder / "images" / f"{id}.jpg", quality=90)
        images.append({"id": id, "file_name": f"{id}.jpg", "width": size[0], "height": size[1]})
        for _ in range(rng.geometric(1 / 7.3)):
            box = np.hstack([rng.uniform(0, 0.5, 2), rng.uniform(0.02, 0.5, 2)]) * np.tile(size, 2)
            annotations.append({"image_id": id, "category_id": int(rng.integers(80)), "bbox": box.tolist()})
    categories = [{"id": id, "name": f"class {id}"} for id in range(80)]
    for name in ("train", "val"):
        (folder / f"{name}.json").write_text(
            json.dumps({"images": images, "annotations": annotations, "categories": categories})
        )
    return folder


def cost(*arguments, cache):
    command, started = [sys.executable, *map(str, arguments)], time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    _, status, usage = os.wait4(subprocess.Popen(command, env=os.environ | {"RCNN_CACHE": str(cache)}, **quiet).pid, 0)
    if status:
        raise SystemExit(f"This failed: {' '.join(command)}")
    return f"{time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 1024:,.0f} MB"


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    cases = [(count, COCO_SIZES) for count in (1, 200, 2000)] + [(count, [(6000, 4000)]) for count in (1, 10)]
    with tempfile.TemporaryDirectory() as name:
        scratch, rcnn, rows = Path(name), ("-m", "rcnn_cli"), []
        run = scratch / "run"
        cost(*rcnn, "train", "--cfg", "demo", "-o", run, "SOLVER.MAX_ITER=60", cache=scratch)
        for place, (count, sizes) in enumerate(cases):
            data = write_photographs(scratch / str(place), count, np.random.default_rng(place), sizes)
            commands = [
                (*rcnn, "check", "--data", data, "-o", data / "check"),
                (*rcnn, "dump-blobs", "--data", data, "-o", data / "blobs"),
                (*rcnn, "predict", run, data / "images", "-o", data / "found"),
                ("-c", PYTHON, run, data / "images"),
            ]
            costs = [cost(*command, cache=data / "cache") for command in commands]
            rows.append([f"{count:,} of {sizes[0][0] * sizes[0][1] / 1e6:.1f} MP", *costs])
        print_table(["images", "check", "dump-blobs", "predict", "Python's predict"], rows)


if __name__ == "__main__":
    main()
