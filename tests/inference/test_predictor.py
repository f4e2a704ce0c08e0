"""Detecting from Python."""

import io
import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from rcnn_cli import InputError, load
from rcnn_cli.runtime.device import Runtime
from tests.torchvision_models import photograph
from tests.untrained import untrained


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


def test_a_folder_stands_for_its_images_in_order():
    Path("photos/more").mkdir(parents=True)
    paths = [Path("photos", name) for name in ("a.png", "b.jpg", "more/c.png")]
    for width, path in enumerate(paths, 50):
        photograph(width, 40).save(path)
    Path("photos/notes.txt").touch()
    found = load(untrained(), "cpu").predict("photos")
    assert [(each.path, each.size[0]) for each in found] == list(zip(paths, (50, 51, 52)))


def test_indexing_keeps_every_field_in_step():
    found = load(untrained("mask"), "cpu").predict(photograph(90, 70), 0)[0]
    is_kept = np.isin(np.arange(len(found)), [1, 3])
    for which in (is_kept, torch.from_numpy(is_kept), [1, 3], slice(1, 4, 2)):
        some = found[which]
        assert some.names == [found.names[1], found.names[3]]
        for name in ("boxes", "scores", "labels", "masks"):
            assert_array_equal(getattr(some, name), getattr(found, name)[[1, 3]])
    assert [each.scores.tolist() for each in found[:2]] == [[score] for score in found.scores[:2]]
    assert (found[found.scores > 1].masks.shape, len(found[[]]), len(found[-1])) == ((0, 70, 90), 0, 1)


def test_a_notebook_is_shown_the_drawing_while_the_image_is_at_hand(monkeypatch):
    monkeypatch.setattr("rcnn_cli.inference.predictor._MOST_PREVIEWS", 1)
    image = photograph(90, 70)
    image.save("photo.png")
    of_file, old, new = load(untrained("mask"), "cpu").predict(["photo.png", image, image], 0)
    for found in (of_file[:3], new[:3]):
        assert_array_equal(Image.open(io.BytesIO(found._repr_png_())), found.drawn_on(image))
    Path("photo.png").unlink()
    copy = pickle.loads(pickle.dumps(new))
    assert [each._repr_png_() for each in (of_file, old, copy)] == [None] * 3
    assert_array_equal(copy.masks, new.masks)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_stream_takes_no_frame_early_and_keeps_their_order(batch_size):
    detector, taken = load(untrained(), "cpu"), []
    frames = (taken.append(width) or photograph(width % 2 * 60 + width, 40) for width in itertools.count(30))
    stream = detector.stream(frames, 0, batch_size)
    assert taken == []
    for count, found in enumerate(itertools.islice(stream, 4)):
        assert len(taken) == (count // batch_size + 1) * batch_size
        expected = detector.predict(photograph(count % 2 * 60 + 30 + count, 40), 0)[0]
        assert_array_equal(found.boxes, expected.boxes)


def test_a_stream_takes_batches_and_gives_what_it_took_before_its_source_failed():
    def frames():
        yield torch.zeros(3, 3, 40, 50)
        raise OSError("unplugged")

    stream = load(untrained(), "cpu").stream(frames(), 0, batch_size=2)
    first, *others = itertools.islice(stream, 3)
    assert [found.size for found in others] == [(50, 40)] * 2
    assert [len(first[0][torch.tensor([is_kept])]) for is_kept in (False, True)] == [0, 1]
    with pytest.raises(OSError, match="unplugged"):
        next(stream)
