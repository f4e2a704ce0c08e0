"""What `rcnn predict` writes and says."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from pycocotools.mask import decode
from torchvision.ops import box_iou

from rcnn_cli import InputError, load
from tests.untrained import untrained


def test_python_and_the_command_line_take_a_low_threshold_alike(rcnn, demo_run, shapes):
    detector, path = load(demo_run, "cpu"), shapes / "images" / "val_001.jpg"
    low, usual = (detector.predict(path, threshold)[0].scores for threshold in (1e-4, None))
    assert 1e-4 <= low.min() < 0.05 < usual.min()
    assert rcnn("predict", demo_run, path, "--threshold", 1e-4, "--json").json["detections"] == len(low)
    assert rcnn("predict", demo_run, path, "--threshold", 1e-4, "TEST.SCORE_THRESH=0.05", "--json").json[
        "detections"
    ] == len(usual)
    with pytest.raises(InputError, match="from 0 to 1"):
        detector.predict(path, 50)


def test_predict_tells_of_an_empty_result_and_of_pictures_from_before(rcnn, demo_run, shapes):
    rcnn("predict", demo_run, shapes / "images" / "val_001.jpg", "-o", "found")
    ran = rcnn("predict", demo_run, shapes / "images" / "val_002.jpg", "-o", "found", "--threshold", 1)
    assert ("1 picture from before: val_001.jpg" in ran.err, "The highest score was" in ran.out) == (True, True)


def test_predict_names_a_damaged_image_and_does_the_rest(rcnn, demo_run, shapes):
    for name in ("a/x.jpg", "b/x.JPG", "b/.hidden.jpg", "b/<b>..\x1b[31m.jpg"):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(shapes / "images" / "val_002.jpg", Path("photos", name))
    Path("photos/broken.png").write_text("not a picture")
    for _ in range(2):  # the second run must not take the first one's pictures for input
        ran = rcnn("predict", demo_run, "photos", "-o", "photos/found", "--threshold", 0.7, "--json")
    assert ("photos/broken.png" in ran.err, ran.json["images"]) == (True, 3)
    rows = json.loads(Path("photos/found/detections.json").read_text())
    assert len({row["file_name"] for row in rows}) == len(list(Path("photos/found/pictures").glob("*.jpg"))) == 3
    assert all(
        row["score"] >= 0.7 and row["name"] == ["disc", "square", "triangle"][row["category_id"] - 1] for row in rows
    )
    assert (
        min(
            row["score"]
            for row in json.loads(
                Path(rcnn("predict", demo_run, "photos/a", "--threshold", 0, "--json").json["file"]).read_text()
            )
        )
        < 0.05
    )


def test_predict_writes_over_nobodys_pictures(rcnn, demo_run, shapes):
    shutil.copytree(shapes / "images", "pictures")
    assert "written over" in rcnn("predict", demo_run, "pictures", "-o", ".", status=2).err


def test_predict_gives_and_draws_masks(rcnn, shapes):
    model, path = untrained("mask"), shapes / "images" / "val_002.jpg"
    rcnn("predict", model, path, "-o", "out", "--threshold", 0.2)
    rows, (found,) = json.loads(Path("out/detections.json").read_text("utf-8")), load(model, "cpu").predict(path, 0.2)
    assert found.masks.any()
    assert np.array_equal(decode([row["segmentation"] for row in rows]).transpose(2, 0, 1), found.masks)


@pytest.mark.parametrize("kind", ["faster", "retinanet"])
def test_class_agnostic_nms_leaves_no_two_boxes_on_one_place(kind, shapes):
    def most_overlap(is_agnostic):
        overrides = {"TEST.CLASS_AGNOSTIC_NMS": is_agnostic, "TEST.NMS": 0.4}
        [found] = load(model, "cpu", overrides=overrides).predict(shapes / "images" / "val_002.jpg", 0.0)
        return found, box_iou(*[torch.tensor(found.boxes)] * 2).nan_to_num().triu(1).max()

    model = untrained(kind, {"MODEL.CONVENTIONS": "torchvision"})
    (by_class, before), (agnostic, after) = most_overlap(False), most_overlap(True)
    assert after <= 0.4 < before
    assert (agnostic.names[0], agnostic.boxes[0].tolist()) == (by_class.names[0], by_class.boxes[0].tolist())
