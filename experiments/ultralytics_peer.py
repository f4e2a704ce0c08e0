"""Time our recipes beside Ultralytics' networks, in turns and with random weights. It needs `pip install ultralytics`.

Detecting is on one picture of 768x576, as most of the aquarium's are: ours at the size that the recipe chooses there
and with NMS, YOLO11l at 640x480 and RT-DETR-l at 640x640, as bare networks. A training step of theirs is a forward and
a backward pass on two pictures of 640x640, with no loss and no optimizer.
"""

import argparse
import os
import sys
import time
from pathlib import Path

os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_VERBOSE": "0"}
sys.path.append(str(Path(__file__).parents[1] / "scripts"))

import torch
from benchmark import CLASSES, examples_of, with_spread
from torch.utils._pytree import tree_leaves
from ultralytics.nn.tasks import DetectionModel, RTDETRDetectionModel

from rcnn_cli.commands.output import print_table
from rcnn_cli.config.limits import raised_limits
from rcnn_cli.config.merge import build, updated
from rcnn_cli.config.parse import read_layers
from rcnn_cli.data.loading.collate import collate
from rcnn_cli.inference.runner import InferenceRunner
from rcnn_cli.model.build import build_detector
from rcnn_cli.runtime.device import Hardware, start_runtime
from rcnn_cli.runtime.distributed import ProcessGroup
from rcnn_cli.training.step import Step

OURS = {"finetune": (992, 736), "finetune_small": (704, 512), "finetune_fast": (576, 416)}
THEIRS = {"yolo11l": (DetectionModel, 480), "rtdetr-l": (RTDETRDetectionModel, 640)}


def ours(name, work, runtime):
    config = build(*read_layers(name), {"MODEL.NUM_CLASSES": CLASSES if work == "train" else 8})
    config = updated(config, raised_limits(config, [7] * 99 + [56]))  # the aquarium's fullest picture
    size, count = ((config.FIT.CROP,) * 2, config.batch_size) if work == "train" else (OURS[name], 1)
    model, batch = build_detector(config), runtime.to_device(config)(collate(list(examples_of(size, count)), size))
    if work == "train":
        step = Step(model, runtime, ProcessGroup())
        return lambda: step(batch, 0), count
    detect = InferenceRunner(model, runtime).detect

    def infer():
        with runtime.active(), torch.no_grad():
            detect(batch)

    return infer, count


def theirs(name, work, runtime):
    kind, height = THEIRS[name]
    model, is_training = kind(f"{name}.yaml", nc=7, verbose=False), work == "train"
    model = (model if is_training else model.eval().fuse(verbose=False)).to(
        runtime.device, memory_format=torch.channels_last
    )
    pixels = torch.rand((2, 3, 640, 640) if is_training else (1, 3, height, 640), device=runtime.device)
    pixels = pixels.contiguous(memory_format=torch.channels_last)

    def run():
        mixed = torch.autocast(runtime.device.type, runtime.dtype, enabled=runtime.precision != "fp32")
        with torch.set_grad_enabled(is_training), mixed:
            outputs = tree_leaves(model.predict(pixels))
        if is_training:
            sum(each.float().mean() for each in outputs if getattr(each, "requires_grad", False)).backward()

    return run, len(pixels)


def seconds(run, runtime):
    start = time.perf_counter()
    run()
    if runtime.device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["infer", "train"])
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    runtime = start_runtime(Hardware(precision=options.precision))
    runs = {name: (ours if name in OURS else theirs)(name, options.work, runtime) for name in OURS | THEIRS}
    times = {name: [] for name in runs}
    for _ in range(1 + options.rounds):
        for name, (run, images) in runs.items():
            times[name].append(seconds(run, runtime) / images)
    print_table([str(runtime), "seconds an image"], [[name, with_spread(each[1:])] for name, each in times.items()])


if __name__ == "__main__":
    main()
