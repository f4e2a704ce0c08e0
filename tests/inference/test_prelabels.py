import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from PIL import Image
from pycocotools import mask as rle_ops

from rcnn_cli.data.convert.outlines import traced
from rcnn_cli.inference.prelabels import doubt
from tests.scenes import load, read
from tests.support import seeds
from tests.untrained import untrained


@pytest.fixture
def photos(shapes):
    for name, source in (("a/x.jpg", 1), ("b/x.jpg", 2), ("é 1.jpg", 3)):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(shapes / "images" / f"val_00{source}.jpg", Path("photos", name))
    pages = [Image.new("RGB", (160, 128), (30, 30, 30)), Image.open(shapes / "images" / "val_004.jpg")]
    pages[0].save("photos/scan.tif", save_all=True, append_images=pages[1:])
    return "photos"


@pytest.mark.parametrize(
    ("format", "namesakes"),
    [("coco", ["default/a/x.jpg", "default/b/x.jpg"]), ("yolo", ["all/a_x.jpg", "all/b_x.jpg"])],
)
def test_training_reads_the_detections_back(format, namesakes, rcnn, demo_run, photos):
    for _ in range(2):  # the second run replaces the first one's data set, and does not take it for input
        summary = rcnn("predict", demo_run, photos, "--format", format, "-o", "photos/out", "--json").json
    dataset = read("photos/out/dataset", val="photos/out/dataset", **{"TRAIN.KEEP_EMPTY": True})[0].val
    rows = load("photos/out/detections.json")
    read_back = zip(
        [dataset.classes[label - 1] for label in dataset.objects.labels], dataset.objects.boxes_xywh.tolist()
    )
    for (name, box), row in zip(
        sorted(read_back), sorted(rows, key=lambda row: (row["name"], row["bbox"])), strict=True
    ):
        assert (name, box) == (row["name"], pytest.approx(row["bbox"], abs=0.01))
    folder = namesakes[0].partition("/")[0]
    names = [*namesakes, *(f"{folder}/{name}" for name in ("é 1.jpg", "scan.frame0.png", "scan.frame1.png"))]
    assert sorted(summary["least_sure"]) == sorted(f"images/{name}" for name in names)
    assert (len(dataset.images), sorted(dataset.object_counts())[0]) == (5, 0)
    assert Path("photos/out/dataset/images", namesakes[1]).read_bytes() == Path("photos/b/x.jpg").read_bytes()
    with Path("photos/out/review.csv").open(encoding="utf-8") as file:
        review = list(csv.DictReader(file))
    assert [row["file_name"] for row in review] == summary["least_sure"]
    assert review == sorted(review, key=lambda row: -float(row["doubt"]))


def test_corrected_labels_and_the_images_themselves_are_never_written_over(rcnn, demo_run, photos):
    arguments = ["--format", "yolo", "-o", "out", "--no-pictures"]
    rcnn("predict", demo_run, photos, *arguments)
    assert "over the images" in rcnn("predict", demo_run, "out/dataset/images", *arguments, status=2).err
    Path("out/dataset/labels/all/a_x.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    assert "a_x.txt" in rcnn("predict", demo_run, photos, *arguments, status=2).err


def test_masks_become_polygons(rcnn, shapes):
    rcnn("predict", untrained("mask"), shapes / "images/val_002.jpg", "--format=coco", "--threshold=0.2", "-o", "out")
    labels = load("out/dataset/annotations/instances_default.json")["annotations"]
    pairs = [(label, row) for label, row in zip(labels, load("out/detections.json")) if label["segmentation"]]
    drawn = [rle_ops.merge(rle_ops.frPyObjects(label["segmentation"], 128, 160)) for label, _ in pairs]
    assert np.median(np.diag(rle_ops.iou(drawn, [row["segmentation"] for _, row in pairs], [0] * len(pairs)))) > 0.8


@given(seeds)
def test_an_outline_keeps_pieces_and_holes_with_few_points(seed):
    x, y, radius = np.random.default_rng(seed).uniform([40, 40, 20], [50, 50, 35])
    distances = np.hypot(*(np.indices((100, 140)) - np.reshape([y, x], (2, 1, 1))))
    mask = (distances < radius) & (distances > radius / 2)
    mask[10:30, 110:130] = True
    rle = rle_ops.encode(np.asfortranarray(mask, np.uint8))
    polygons = traced(mask[2:, 3:], 3, 2, 0.75)
    drawn = rle_ops.merge(rle_ops.frPyObjects([each.ravel().tolist() for each in polygons], 100, 140))
    assert (len(polygons), sum(map(len, polygons)) < 80) == (2, True)
    assert rle_ops.iou([drawn], [rle], [0])[0, 0] > 0.94


def test_doubt_is_highest_near_the_threshold_and_not_in_a_crowd():
    assert doubt(np.array([0.6, 0.4]), 0.5) == pytest.approx(0.8 / (0.8 + 1.2 + 1))
    assert doubt(np.array([]), 0.5) < doubt(np.full(80, 0.95), 0.5) < doubt(np.array([0.45]), 0.5)
