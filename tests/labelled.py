"""Small folders of YOLO, Pascal VOC and LabelMe labels, and shorthands for reading them. Pictures are 64x48."""

import json
from pathlib import Path

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.read import read_checked
from rcnn_cli.data.sources.folder_layouts import split_files
from tests.scenes import scene
from tests.support import demo_config

LINE, LINE_BOX = "0 0.5 0.5 0.25 0.5\n", [24, 12, 16, 24]


def write(files, root="data"):
    """`files` has text or bytes by name, or None for a picture."""
    for name, content in files.items():
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            scene(name).save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(root)


def voc(*objects, picture="", size=(64, 48)):
    """Each object is a name, four corners and perhaps `difficult`."""
    elements = [
        f"<object><name>{name}</name><difficult>{int(any(difficult))}</difficult><bndbox><xmin>{left}</xmin>"
        f"<ymin>{top}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for name, left, top, right, bottom, *difficult in objects
    ]
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{picture}</filename>{sides}{''.join(elements)}</annotation>"


def shape(label, kind, points, **more):
    return {"label": label, "shape_type": kind, "points": points, **more}


def labelme(*shapes, **more):
    return json.dumps({"shapes": shapes, "imageWidth": 64, "imageHeight": 48, **more})


def splits_of(data):
    return split_files(Path(data))


def read_split(data="data", split=None, **settings):
    """A split, or else the first, as it is annotated; and all that was said of it."""
    files, findings = splits_of(data), Findings()
    config = demo_config({"TRAIN.DATASETS": (str(files[split or next(iter(files))]),)}, settings)
    dataset = read_checked(config, "TRAIN", 0, findings)
    return dataset, " ".join(f"{level}: {message}" for level, message in findings.found)


def boxes_by_image(dataset):
    names = enumerate(dataset.images.names.tolist())
    return {name: dataset.objects_of(image).boxes_xywh.round(4).tolist() for image, name in names}
