"""Time `rcnn train` and `rcnn eval` from JPEG files, beside a tuned torchvision loop over the same batches."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from benchmark import RATE, parsed, peer, their_model
from benchmark_files import alone
from generated_data import write_photographs
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

from rcnn_cli.commands.output import print_table
from rcnn_cli.config.merge import build
from rcnn_cli.config.parse import read_layers
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.loading.sampler import TrainingSampler
from rcnn_cli.data.splits.assign import read_data

WARM_UP = 1 / 3  # of the steps, which are left out of the steady rate


class Files(torch.utils.data.Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __getitem__(self, image):
        objects, images = self.dataset.objects_of(image), self.dataset.images
        objects = objects[~objects.is_crowd]
        target = {"boxes": images.corners(objects.boxes_xywh, image).astype("f"), "labels": objects.labels}
        return pil_to_tensor(Image.open(os.fsdecode(images.paths[image])).convert("RGB")), target


def their_loop(options, work, run):
    """The time at which each batch is done."""
    config = build(*read_layers(str(run / "config.yaml")))
    data, step, device = read_data(config, Findings()), peer(options, work, "tuned"), options.device
    order = TrainingSampler(data.train.images.sizes, config)
    if work == "train":
        dataset, batches = data.train, [[slot.image for slot in order(at).samples] for at in range(options.steps)]
    else:
        dataset, batches = data.val, [[image] for image in range(len(data.val.images))]
    loader = torch.utils.data.DataLoader(
        Files(dataset), batch_sampler=batches, collate_fn=list, num_workers=min(4, os.cpu_count() - 1)
    )
    times = [time.time()]
    for batch in loader:
        targets = [{name: torch.from_numpy(part).to(device) for name, part in each.items()} for _, each in batch]
        step([picture.to(device) / 255 for picture, _ in batch], targets)
        times.append(time.time())
    return times


def steady_rate(times, batch):
    first = int(WARM_UP * len(times))
    return batch * (len(times) - 1 - first) / (times[-1] - times[first])


def rcnn(options, *arguments):
    hardware = ["--device", options.device, "--precision", options.precision, "--json"]
    command = [sys.executable, "-m", "rcnn_cli", *map(str, arguments), *hardware]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def result_of(process):
    printed = process.communicate()[0]
    if process.returncode:
        sys.exit(f"rcnn ended with status {process.returncode}, so nothing was timed.")
    return json.loads(printed)


def time_training(options, data, scratch):
    (long, short), run, batch = options.size, scratch / "run", 2 if options.device == "cpu" else 16
    settings = {"NUM_GPUS": batch // 2, "SOLVER.MAX_ITER": options.steps, "SOLVER.BASE_LR": RATE}
    settings |= {"TRAIN.WEIGHTS": scratch / "model.pth", "TRAIN.SCALES": short, "TEST.SCALE": short}
    settings |= {"TRAIN.MAX_SIZE": long, "TEST.MAX_SIZE": long}
    words = [f"{name}={value}" for name, value in settings.items()]
    started, log = time.time(), run / "log.jsonl"
    with rcnn(options, "train", "--cfg", "torchvision_faster_rcnn_R-50-FPN", *data, "-o", run, *words) as process:
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.05)
        first_step = time.time() - started
        result_of(process)
    ours = steady_rate([0, *(json.loads(line)["seconds"] for line in log.read_text().splitlines())], batch)
    started, times = time.time(), alone(their_loop, options, "train", run)
    theirs = steady_rate(times, batch)
    rows = [["rcnn train", ours, first_step, 1], ["tuned", theirs, times[1] - started, ours / theirs]]
    show([f"training, batch {batch}", "images/s", "first step, s", "rcnn is"], rows)


def time_scoring(options, scratch):
    """With the random model's own class layer, which gives NMS work to do."""
    run = scratch / "run"
    with rcnn(options, "eval", scratch / "model.pth", "--cfg", run / "config.yaml", "-o", scratch / "eval") as process:
        ours = result_of(process)["images_per_second"]
    times = alone(their_loop, options, "infer", run)
    theirs = (len(times) - 1) / (times[-1] - times[0])
    show(
        ["inference, warm-up included", "images/s", "rcnn is"],
        [["rcnn eval", ours, 1], ["tuned", theirs, ours / theirs]],
    )


def show(headings, rows):
    print_table(headings, [[name, *(f"{figure:.2f}" for figure in figures)] for name, *figures in rows])


def shortened(source, count, target):
    coco = json.loads(source.read_bytes())
    ids = {image["id"] for image in coco["images"][:count]}
    annotations = [row for row in coco["annotations"] if row["image_id"] in ids]
    target.write_text(json.dumps(coco | {"images": coco["images"][:count], "annotations": annotations}))
    return target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="COCO's classes in train.json, val.json and images/; or it generates")
    parser.add_argument("--steps", type=int, help="12 on a CPU, 150 on a GPU. Twice as many images are scored")
    options = parsed(parser, model="faster")
    options.steps = options.steps or (12 if options.device == "cpu" else 150)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        folder = options.data or write_photographs(scratch / "data", 16 * options.steps, np.random.default_rng(0))
        val = shortened(folder / "val.json", 2 * options.steps, scratch / "val.json")
        torch.save(their_model("faster", options.size).state_dict(), scratch / "model.pth")
        time_training(options, ["--data", folder, "--val", val, "--images", folder / "images"], scratch)
        time_scoring(options, scratch)


if __name__ == "__main__":
    main()
