"""Time each feature as a whole command, with its peak memory, on a small input and on one ten times as large.

The network is the demo's, so that the time is the command's own and not the model's. Start-up is included, and no
command finds what an earlier one cached. The inputs are generated: 200 photographs of COCO's size, one of 4 megapixels
for tiles, one of 24, and a clip of 100 frames of 1280x720.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
from benchmark_files import alone
from generated_data import write_clip, write_detections, write_label_files, write_photographs

from rcnn_cli.commands.output import print_table

COMMANDS = {
    "check, COCO": "check --data coco/train.json",
    "check, YOLO": "check --data yolo",
    "check, VOC": "check --data voc",
    "check, LabelMe": "check --data labelme",
    "convert to YOLO": "convert --data coco/train.json --format yolo",
    "convert to COCO": "convert --data yolo --format coco",
    "inspect-anchors": "inspect-anchors --data coco/train.json",
    "dump-blobs": "dump-blobs --data coco/train.json",
    "train, ten steps": "train --cfg demo --data coco/train.json SOLVER.MAX_ITER 10",
    "eval, with suspects": "eval --detections a.json --data coco/val.json",
    "compare": "compare a.json b.json --data coco/val.json",
    "eval of a model": "eval ../boxes --data coco/val.json",
    "predict": "predict ../boxes coco/images",
    "predict, pre-labels": "predict ../boxes coco/images --format yolo --no-pictures",
    "predict, keypoints": "predict ../keypoints coco/images",
    "predict, 24 megapixels each": "predict ../boxes large/images",
    "predict, tiles": "predict ../boxes wide/images --tile 256",
    "predict, video": "predict ../boxes clip.mp4",
}
CALLS = {
    "Python's predict": "load('../boxes').predict('coco/images')",
    "Python's stream": "all(found.size for found in load('../boxes').stream('coco/images'))",
    "Python's evaluate": "evaluate('../boxes', data='coco/val.json')",
}
FEATURES = {name: ["-m", "rcnn_cli", *shlex.split(words)] for name, words in COMMANDS.items()} | {
    name: ["-c", f"from rcnn_cli import evaluate, load; {call}"] for name, call in CALLS.items()
}


def cost(*arguments):
    command, started = [sys.executable, *arguments], time.perf_counter()
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as said:
        process = subprocess.Popen(command, env=os.environ | {"RCNN_CACHE": cache}, stdout=said, stderr=said)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            said.seek(0)
            raise SystemExit(f"This failed: {shlex.join(command)}\n{said.read()}")
    return f"{time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 1024:,.0f} MB"


def write_inputs(folder, times):
    rng = np.random.default_rng(times)
    coco = write_photographs(folder / "coco", 200 * times, rng, classes=["disc", "square", "triangle"])
    write_photographs(folder / "large", times, rng, [(6000, 4000)])
    write_photographs(folder / "wide", 1, rng, [(round(2400 * times**0.5), round(1660 * times**0.5))])
    write_clip(folder / "clip.mp4", 100 * times, rng)
    for form in ("voc", "labelme"):
        write_label_files(coco, folder / form, form)
    for name in ("a.json", "b.json"):
        write_detections(coco, folder / name, rng)
    with chdir(folder):
        cost(*FEATURES["convert to YOLO"], "-o", "yolo")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="time only the features whose names have one of these")
    parser.add_argument("--folder", type=Path, help="keep the inputs and the models here, for another run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch)).resolve()
        for name, keys in (("boxes", []), ("keypoints", ["MODEL.KEYPOINTS_ON=True"])):
            cost("-m", "rcnn_cli", "train", "--cfg", "demo", "-o", str(folder / name), "SOLVER.MAX_ITER=150", *keys)
        rows = {name: [name] for name in FEATURES if any(word in name for word in options.words)}
        for times in (1, 10):
            inputs = folder / f"times-{times}"
            if not inputs.exists():
                alone(write_inputs, inputs, times)  # a child's peak memory is never under its parent's
            with chdir(inputs):
                for name, row in rows.items():
                    row.append(cost(*FEATURES[name]))
        print_table(["feature", "small", "ten times"], list(rows.values()))


if __name__ == "__main__":
    main()
