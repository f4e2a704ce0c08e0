"""Small data sets whose pictures depend only on their names, and shorthands for the commands that read them."""

import json
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from rcnn_cli.config.merge import build
from rcnn_cli.config.parse import read_layers
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.sources.locate import data_settings
from rcnn_cli.data.splits.assign import read_data
from tests.support import small_coco

TRAIN = ["train", "--cfg", "demo", "--device", "cpu", "SOLVER.MAX_ITER=4", "TEST.EVAL_COUNT=0"]
BRIEF = [*TRAIN, "SOLVER.MAX_ITER=1", "TEST.SCORE_THRESH=0", "DATA_LOADER.NUM_THREADS=0"]
BOX = [8, 8, 30, 20]


def scene(name):
    """Smooth, 64x48, and unlike that of any other name."""
    noise = np.random.default_rng(zlib.crc32(name.encode())).integers(40, 200, (6, 8, 3), np.uint8)
    return Image.fromarray(noise).resize((64, 48), Image.Resampling.BICUBIC)


def numbered(stop, start=0, pattern="img_{:03}.png"):
    return [pattern.format(number) for number in range(start, stop)]


def save(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content))
    return Path(path)


def load(path):
    return json.loads(Path(path).read_text())


def write_set(file, pictures, folder=None, name="cat"):
    """One box on each of `pictures`, which are names or a dictionary of pictures by name. Gives the json's content."""
    pictures = pictures if isinstance(pictures, dict) else {each: scene(each) for each in pictures}
    for each, picture in pictures.items():
        path = Path(folder or Path(file).parent / "images", each)
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path)
    coco = {
        "images": [
            {"id": id, "file_name": each, "width": picture.width, "height": picture.height}
            for id, (each, picture) in enumerate(pictures.items(), 1)
        ],
        "annotations": [
            {"id": id, "image_id": id, "category_id": 1, "bbox": BOX} for id in range(1, len(pictures) + 1)
        ],
        "categories": [{"id": 1, "name": name}],
    }
    save(file, coco)
    return coco


def read(*data, val=None, images=None, **settings):
    """The training and validation data, and all that was said of it."""
    findings = Findings()
    options = data_settings([Path(each) for each in data], val and Path(val), images and Path(images))
    found = read_data(build(*read_layers("demo"), options, settings), findings)
    return found, " ".join(f"{level}: {message}" for level, message in findings.found)


def names_of(dataset):
    return set(dataset.images.names.tolist())


def split(count, prefix):
    return small_coco([[BOX, [40, 30, 20, 20]]] * count, prefix=prefix)


def check(rcnn, *arguments, status=0):
    summary = rcnn("check", "--json", *arguments, status=status).json
    return summary, " ".join(finding["message"] for finding in summary["findings"])
