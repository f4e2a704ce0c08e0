"""Generated photographs, labels and clips for the benchmarks."""

import json

import numpy as np
from PIL import Image

COCO_SIZES = [(640, 480)] * 4 + [(640, 427)] * 4 + [(480, 640), (427, 640), (500, 375), (640, 360), (612, 612)]


def photograph(size, rng):
    """Blurred noise, which takes about as many bytes a pixel as COCO's JPEGs do."""
    grain = rng.integers(256, size=(size[1] // 6, size[0] // 6, 3), dtype=np.uint8)
    return Image.fromarray(grain).resize(size, Image.Resampling.BILINEAR)


def write_photographs(folder, count, rng, sizes=COCO_SIZES, classes=None):
    """With about COCO's sizes and boxes an image, and by default its 80 classes. val.json lists them too."""
    (folder / "images").mkdir(parents=True)
    images, annotations, classes = [], [], classes or [f"class {id}" for id in range(80)]
    for id in range(count):
        size = sizes[rng.integers(len(sizes))]
        photograph(size, rng).save(folder / "images" / f"{id}.jpg", quality=90)
        images.append({"id": id, "file_name": f"{id}.jpg", "width": size[0], "height": size[1]})
        for _ in range(rng.geometric(1 / 7.3)):
            box = np.hstack([rng.uniform(0, 0.5, 2), rng.uniform(0.02, 0.5, 2)]) * np.tile(size, 2)
            annotations.append({"image_id": id, "category_id": int(rng.integers(len(classes))), "bbox": box.tolist()})
    categories = [{"id": id, "name": name} for id, name in enumerate(classes)]
    for name in ("train", "val"):
        (folder / f"{name}.json").write_text(
            json.dumps({"images": images, "annotations": annotations, "categories": categories})
        )
    return folder


def _voc(image, objects):
    corners = "<xmin>{:.0f}</xmin><ymin>{:.0f}</ymin><xmax>{:.0f}</xmax><ymax>{:.0f}</ymax>"
    listed = "".join(
        f"<object><name>{name}</name><bndbox>{corners.format(x + 1, y + 1, x + w, y + h)}</bndbox></object>"
        for name, (x, y, w, h) in objects
    )
    return ".xml", f"<annotation><filename>{image['file_name']}</filename>{listed}</annotation>"


def _labelme(image, objects):
    shapes = [
        {"label": name, "shape_type": "rectangle", "points": [[x, y], [x + w, y + h]]} for name, (x, y, w, h) in objects
    ]
    return ".json", json.dumps({"imagePath": image["file_name"], "shapes": shapes})


def write_label_files(data, folder, form):
    """The photographs of `data`, linked into `folder`, each beside its file of "voc" or "labelme" labels."""
    coco = json.loads((data / "train.json").read_bytes())
    objects = [[] for _ in coco["images"]]
    for row in coco["annotations"]:
        objects[row["image_id"]].append((coco["categories"][row["category_id"]]["name"], row["bbox"]))
    folder.mkdir()
    for image, its_objects in zip(coco["images"], objects):
        picture = folder / image["file_name"]
        picture.hardlink_to(data / "images" / picture.name)
        suffix, text = {"voc": _voc, "labelme": _labelme}[form](image, its_objects)
        picture.with_suffix(suffix).write_text(text)


def write_detections(data, path, rng):
    """A results file with each of the objects of `data` five times, at a random score and a little out of place."""
    found = [
        row | {"bbox": (row["bbox"] * rng.uniform(0.85, 1.15, 4)).tolist(), "score": rng.random()}
        for row in json.loads((data / "val.json").read_bytes())["annotations"] * 5
    ]
    path.write_text(json.dumps(found))


def write_clip(path, count, rng, size=(1280, 720)):
    """A pan across one photograph, in H.264."""
    import av

    scene = np.asarray(photograph((size[0] + count, size[1]), rng))
    with av.open(path, "w") as clip:
        stream = clip.add_stream("h264", 30, {"preset": "veryfast"}, width=size[0], height=size[1])
        for left in range(count):
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, left : left + size[0]].copy())))
        clip.mux(stream.encode())
