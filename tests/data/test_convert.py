"""`rcnn convert`."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from hotcoco import mask as rle_ops
from hypothesis import given, settings

from rcnn_cli.data.segmentation import as_rle
from tests.labelled import LINE, LINE_BOX, boxes_by_image, read_split, voc, write
from tests.scenes import load, save, write_set
from tests.support import random_boxes, seeds, small_coco, write_coco


def convert(rcnn, data, format, output, *more, status=0):
    return rcnn("convert", "--data", data, "--format", format, "-o", output, *more, status=status)


@settings(max_examples=4)
@given(seed=seeds)
def test_any_boxes_come_back_from_yolo(seed, rcnn):
    rng, folder = np.random.default_rng(seed), Path(tempfile.mkdtemp(dir="."))
    size = rng.integers(20, 300, 2).tolist()
    corners = [random_boxes(rng, count, *size) for count in (3, 0, 1)]
    boxes = [np.hstack([some[:, :2], some[:, 2:] - some[:, :2]]) for some in corners]
    coco = small_coco(boxes, size, names=("no", "a: b", "unused"))
    convert(rcnn, write_coco(folder / "first", coco), "yolo", folder / "yolo")
    convert(rcnn, folder / "yolo", "coco", folder / "back")
    back = load(folder / "back/all.json")
    assert (back["images"], back["categories"]) == (coco["images"], coco["categories"])
    for ours, theirs in zip(back["annotations"], coco["annotations"], strict=True):
        assert (ours["image_id"], ours["category_id"]) == (theirs["image_id"], theirs["category_id"])
        assert ours["bbox"] == pytest.approx(theirs["bbox"], abs=1e-5)


@settings(max_examples=4)
@given(seed=seeds)
def test_any_mask_with_pieces_and_holes_comes_back_from_yolo(seed, rcnn):
    folder = Path(tempfile.mkdtemp(dir="."))
    pixels = (np.random.default_rng(seed).random((6, 8)) < 0.6).repeat(8, 0).repeat(8, 1)
    coco = small_coco([[[0, 0, 64, 48]]], (64, 48))
    counts = rle_ops.encode(np.asfortranarray(pixels, np.uint8))["counts"].decode()
    coco["annotations"][0]["segmentation"] = {"size": [48, 64], "counts": counts}
    convert(rcnn, write_coco(folder / "first", coco), "yolo", folder / "yolo")
    convert(rcnn, folder / "yolo", "coco", folder / "back")
    polygons = load(folder / "back/all.json")["annotations"][0]["segmentation"]
    assert (rle_ops.decode(as_rle(polygons, 64, 48)) != pixels).mean() < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "points", "keypoints"),
    [([2, 3], "0.25 0.5 1 0.75 0.25 0", [16, 24, 1, 48, 12, 0]), ([2, 2], "0.25 0.5 0 0", [16, 24, 2, 0, 0, 0])],
)
def test_keypoints_survive_both_ways(shape, points, keypoints, rcnn):
    pose = {"kpt_shape": shape, "flip_idx": [1, 0], "kpt_names": {0: ["left", "right"]}}
    line, description = f"{LINE.strip()} {points}\n", yaml.safe_dump({"train": "images", "names": ["cat"], **pose})
    convert(rcnn, write({"data.yaml": description, "images/a.png": None, "labels/a.txt": line}), "coco", "coco")
    annotation = load("coco/train.json")["annotations"][0]
    assert (annotation["bbox"], annotation["keypoints"], annotation["num_keypoints"]) == (LINE_BOX, keypoints, 1)
    as_text = load("coco/train.json")
    as_text["annotations"][0]["keypoints"] = list(map(str, keypoints))
    Path("coco/train.json").write_text(json.dumps(as_text))
    convert(rcnn, "coco", "coco", "again")
    assert load("again/train.json")["annotations"][0]["keypoints"] == keypoints
    convert(rcnn, "coco", "yolo", "yolo")
    assert Path("yolo/labels/train/a.txt").read_text() == line
    assert pose.items() <= yaml.safe_load(Path("yolo/data.yaml").read_text()).items()


@pytest.mark.slow
def test_splits_that_number_their_pictures_alike_keep_their_own(rcnn):
    for split in ("train", "val", "test"):
        write({f"{split}/1.png": None, f"{split}/1.xml": voc(("cat", 1, 1, 9, 9), ("cat", 5, 5, 20, 20, True))})
    convert(rcnn, "data", "coco", "out")
    for split in ("train", "val", "test"):
        coco = load(f"out/{split}.json")
        assert (
            Path("out/images", coco["images"][0]["file_name"]).read_bytes() == Path(f"data/{split}/1.png").read_bytes()
        )
        assert [(each["iscrowd"], each.get("is_difficult")) for each in coco["annotations"]] == [(0, None), (1, 1)]


def test_coco_keeps_its_other_fields_and_yolo_says_what_it_cannot_hold(rcnn):
    coco = write_set("data/all.json", ["a.png", "a.jpg"]) | {"licenses": [{"id": 4}]}
    coco["images"][0]["license"] = 4
    coco["annotations"][0] |= {"iscrowd": 1, "track": 7}
    save("data/all.json", coco)
    convert(rcnn, "data", "coco", "coco")
    back = load("coco/all.json")
    assert (back["licenses"], back["images"], back["annotations"][0]["track"]) == ([{"id": 4}], coco["images"], 7)
    assert "YOLO has no crowds" in convert(rcnn, "data", "yolo", "yolo").err
    assert boxes_by_image(read_split("yolo")[0]) == {"images/all/a.png": [], "images/all/all_a.jpg": [[8, 8, 30, 20]]}


@pytest.mark.parametrize(("columns", "points"), [(3, "0.25 0.5 2 0 0 0 0 0 0 0.5 0.5 0"), (2, "0.25 0.5 0 0 0 0 0 0")])
def test_a_keypoint_outside_the_picture_is_written_as_unlabelled(columns, points, rcnn):
    coco = small_coco([[LINE_BOX]], (64, 48), names=["cat"])
    coco["categories"][0]["kpt_shape"] = [4, columns]
    coco["annotations"][0]["keypoints"] = [16, 24, 2, 66, 24, 1, 16, -2, 2, 32, 24, 0]
    assert "a keypoint outside" in convert(rcnn, write_coco(Path("data"), coco), "yolo", "yolo").err
    assert next(Path("yolo").glob("labels/all/*.txt")).read_text() == f"{LINE.strip()} {points}\n"


def test_one_mask_makes_every_box_a_polygon(rcnn):
    write({"train/a.png": None, "train/a.txt": "0 0 0 1 0 0 1", "val/b.png": None, "val/b.txt": LINE})
    convert(rcnn, "data", "yolo", "yolo")
    assert Path("yolo/labels/val/b.txt").read_text() == "0 0.375 0.25 0.625 0.25 0.625 0.75 0.375 0.75\n"


def test_no_annotation_is_written_with_the_id_zero(rcnn):
    coco = small_coco([[LINE_BOX, [1, 1, 9, 9]]], (64, 48))
    coco["annotations"][1]["id"] = 0
    convert(rcnn, write_coco(Path("data"), coco), "coco", "coco")
    assert [each["id"] for each in load("coco/all.json")["annotations"]] == [1, 2]


def test_only_an_earlier_conversion_is_replaced(rcnn):
    write_set("first/all.json", ["a.png"])
    write_set("second/all.json", ["b.png"])
    convert(rcnn, "first", "yolo", "out")
    convert(rcnn, "second", "yolo", "out")
    assert sorted(path.name for path in Path("out").glob("*/all/*")) == ["b.png", "b.txt"]
    assert "being converted" in convert(rcnn, "out", "coco", "out", status=2).err
    assert "did not write" in convert(rcnn, "first", "coco", "second", status=2).err
    Path("out/labels/all/b.txt").write_text(LINE)
    assert "labels/all/b.txt" in convert(rcnn, "second", "yolo", "out", status=2).err
    assert Path("out/labels/all/b.txt").read_text() == LINE


def test_a_difficult_object_comes_back_from_coco_as_one(rcnn):
    write({"a.png": None, "a.xml": voc(("cat", 1, 1, 20, 20), ("cat", 30, 20, 50, 40, True))})
    convert(rcnn, "data", "coco", "coco")
    objects = read_split("coco")[0].objects
    assert (objects.is_difficult.tolist(), objects.is_crowd.tolist()) == ([False, True], [False, False])


def test_an_unused_background_class_keeps_its_number(rcnn):
    write({"images/a.png": None, "labels/a.txt": f"1{LINE[1:]}", "classes.txt": "background\ncat\n"})
    convert(rcnn, "data", "yolo", "yolo")
    assert yaml.safe_load(Path("yolo/data.yaml").read_text())["names"] == {0: "background", 1: "cat"}
    assert Path("yolo/labels/all/a.txt").read_text() == f"1{LINE[1:]}"
