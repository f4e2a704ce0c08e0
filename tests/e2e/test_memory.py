"""Memory stays bounded on large inputs."""

import json
import os
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.formats.coco import read_coco
from rcnn_cli.data.loading.examples import training_example
from rcnn_cli.data.loading.loader import load_batches
from rcnn_cli.data.loading.sampler import TrainingSampler
from tests.support import demo_config, small_coco, start, write_coco

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="these read /proc")]


def test_an_image_of_5000_boxes_trains_in_under_4_gib(tmp_path):
    rng = np.random.default_rng(0)
    boxes = np.hstack([rng.uniform(0, [1290, 760], (5000, 2)), rng.uniform(8, 40, (5000, 2))])
    data = write_coco(tmp_path, small_coco([boxes], (1333, 800)))
    torch.save(torchvision.models.resnet18(zero_init_residual=True).state_dict(), "body.pth")
    sizes = [
        f"{key}={value}"
        for key, value in {
            "TRAIN.SCALES": 800,
            "TRAIN.MAX_SIZE": 1333,
            "TEST.SCALE": 800,
            "TEST.MAX_SIZE": 1333,
        }.items()
    ]
    process = start(
        "train",
        "--cfg",
        "finetune_resnet_small",
        "--data",
        data,
        "--device",
        "cpu",
        "TRAIN.WEIGHTS=body.pth",
        "SOLVER.MAX_ITER=8",
        "TEST.EVAL_COUNT=0",
        *sizes,
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, process.stderr.read()
    print(f"peak {usage.ru_maxrss / 2**20:.2f} GiB")
    assert usage.ru_maxrss < 4 * 2**20


def private_megabytes(pid):
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) / 1024


def test_memory_stays_level_over_an_epoch_of_100000_images(tmp_path):
    write_coco(tmp_path, small_coco([[]], (32, 24)))
    Path("many.json").write_text(json.dumps(small_coco([[[1, 2, 9, 9]] * 7] * 100_000, (32, 24))))
    dataset = read_coco(Path("many.json"), Findings())
    dataset = replace(
        dataset, images=replace(dataset.images, paths=np.full(100_000, bytes(tmp_path / "images" / "p1.png")))
    )
    config = demo_config({"TRAIN.IMS_PER_BATCH": 20, "TRAIN.USE_FLIPPED": False})
    specs, held = map(TrainingSampler(dataset.images.sizes, config), range(5000)), []
    with closing(load_batches(dataset, specs, training_example, config, workers=1)) as batches:
        for step, _ in enumerate(batches):
            if step in (250, 4990):
                workers = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
                held.append(sum(map(private_megabytes, ["self", *workers])))
    print(f"grew by {held[1] - held[0]:.1f} MB")
    assert held[1] - held[0] < 20
