"""The data sets that a config may name without a path: Detectron's, COCO 2017, and the demo's shapes."""

import os
from pathlib import Path

from rcnn_cli.config.schema import Config
from rcnn_cli.data.sources.folder_layouts import Source
from rcnn_cli.data.sources.synthetic import SHAPES, shapes_file
from rcnn_cli.files.paths import expand_home
from rcnn_cli.messages import InputError


def _entries() -> dict[str, tuple[str, str, str]]:
    """Map each data set's name to its annotation file, its image folder and the prefix of its images' file names.

    Both paths are relative to the data root.
    """
    entries = {}
    for name, kind in (("coco", "instances"), ("keypoints_coco", "person_keypoints")):
        for split in ("train", "val", "minival", "valminusminival"):
            folder = "coco/coco_train2014" if split == "train" else "coco/coco_val2014"
            entries[f"{name}_2014_{split}"] = (f"coco/annotations/{kind}_{split}2014.json", folder, "")
        for split in ("train", "val"):
            entries[f"{name}_2017_{split}"] = (f"coco/annotations/{kind}_{split}2017.json", f"coco/{split}2017", "")
        for split in ("test", "test-dev"):
            for year, prefix in ((2015, ""), (2017, "COCO_test2015_")):
                entries[f"{name}_{year}_{split}"] = (
                    f"coco/annotations/image_info_{split}{year}.json",
                    "coco/coco_test2015",
                    prefix,
                )
    for split in ("train", "val"):
        entries[f"coco_stuff_{split}"] = (f"coco/annotations/coco_stuff_{split}.json", f"coco/coco_{split}2014", "")
    for year, split in ((2007, "train"), (2007, "val"), (2007, "test"), (2012, "train"), (2012, "val")):
        entries[f"voc_{year}_{split}"] = (f"VOC{year}/annotations/voc_{year}_{split}.json", f"VOC{year}/JPEGImages", "")
    for split, kind in (("train", "gtFine"), ("val", "filtered_gtFine"), ("test", "gtFine")):
        file = f"cityscapes/annotations/instancesonly_{kind}_{split}.json"
        entries[f"cityscapes_fine_instanceonly_seg_{split}"] = (file, "cityscapes/images", "")
    return entries


CATALOGUE = _entries()


def data_root(config: Config) -> Path:
    return expand_home(config.DATA_ROOT or os.environ.get("RCNN_DATA_ROOT", "."))


def is_catalogued(name: str) -> bool:
    return name in CATALOGUE or name in SHAPES


def catalogued(name: str, config: Config) -> Source:
    if name in SHAPES:
        return Source(shapes_file(name))
    annotations, images, prefix = CATALOGUE[name]
    root = data_root(config)
    if not (root / annotations).is_file():
        raise InputError(
            f"The data set {name} should be at {root / annotations}, and is not. Set DATA_ROOT or $RCNN_DATA_ROOT "
            f"to the folder that holds {annotations.partition('/')[0]}/, or give other data with --data."
        )
    # COCO's own archives unpack to other names than Detectron's, and those are found from the json.
    return Source(root / annotations, root / images, prefix) if (root / images).is_dir() else Source(root / annotations)
