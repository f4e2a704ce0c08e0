"""Detecting from Python."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from rcnn_cli import InputError, load
from rcnn_cli.runtime.device import Runtime


def test_a_path_an_image_an_array_and_a_rotated_photograph_give_the_same(demo_run, shapes):
    path = shapes / "images" / "val_001.jpg"
    picture, tags = Image.open(path), Image.Exif()
    tags[0x0112] = 6
    picture.rotate(90, expand=True).save("turned.png", exif=tags)
    detector = load(demo_run, device="cpu")
    first, *others = detector.predict(
        [path, str(path), picture, np.asarray(picture), "turned.png", Image.open("turned.png")], threshold=0.5
    )
    for other in others:
        assert_allclose(other.boxes, first.boxes)
    truth = [row for row in json.loads((shapes / "val.json").read_text())["annotations"] if row["image_id"] == 1]
    assert sorted(first.names) == sorted(detector.classes[row["category_id"] - 1] for row in truth)
    assert first.masks is None
    enlarged = detector.predict(picture.resize((640, 512)), threshold=0.5)[0]
    assert_allclose(np.sort(enlarged.boxes, 0), 4 * np.sort(first.boxes, 0), atol=8)
    with pytest.raises(InputError, match="uint8"):
        detector.predict(np.zeros((3, 9, 9)))


def test_batch_mates_change_nothing_and_the_order_is_kept(demo_run, shapes, monkeypatch):
    pictures = [
        Image.open(path).crop((0, 0, 160 - 50 * (place % 2), 128))
        for place, path in enumerate(sorted(shapes.glob("images/val*")))
    ]
    alone = load(demo_run, "cpu").predict(pictures, 0.3)
    monkeypatch.setattr(Runtime, "pixels_at_once", 50_000)
    for one, other in zip(alone, load(demo_run, "cpu").predict(pictures, 0.3), strict=True):
        assert_allclose(one.boxes, other.boxes, atol=0.01)


def test_a_picture_is_drawn_on_as_it_was_detected_in(demo_run, shapes):
    picture, tags = Image.open(shapes / "images" / "val_001.jpg"), Image.Exif()
    tags[0x0112] = 6
    picture.rotate(90, expand=True).save("turned.png", exif=tags)
    (found,) = load(demo_run, "cpu").predict("turned.png", 0.5)
    drawings = [found.drawn_on(source) for source in (picture, Image.open("turned.png"), "turned.png")]
    assert len({drawing.tobytes() for drawing in drawings}) == 1


def test_an_open_image_that_is_cut_off_is_bad_input(demo_run, shapes):
    Path("cut.jpg").write_bytes((shapes / "images" / "val_001.jpg").read_bytes()[:1500])
    with Image.open("cut.jpg") as image, pytest.raises(InputError, match="truncated"):
        load(demo_run, "cpu").predict(image)
