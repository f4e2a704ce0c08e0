"""What `predict` takes: files and their pages, folders, arrays and tensors."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor, to_tensor

from rcnn_cli import InputError, load
from rcnn_cli.inference.inputs import find_pages
from rcnn_cli.messages import log_to_terminal
from rcnn_cli.report.drawing import save_image
from tests.support import small_coco, write_coco
from tests.torchvision_models import photograph
from tests.untrained import untrained


def assert_all_same(predictions, count):
    first, *others = predictions
    assert len(first) > 5
    assert len(predictions) == count
    for other in others:
        assert_array_equal(other.boxes, first.boxes)
        assert_array_equal(other.scores, first.scores)


def rows_in(folder):
    return json.loads(Path(folder, "detections.json").read_text("utf-8"))


def test_a_large_jpeg_gives_the_same_by_path_as_an_array_and_in_eval(rcnn):
    data = write_coco(Path("data"), small_coco([[[9, 9, 400, 400]]], (1201, 1003), names=("b",)))
    photograph(1201, 1003).save(path := "data/images/p1.png", "JPEG")
    found = load(untrained(), "cpu").predict([path, Image.open(path), np.asarray(Image.open(path))])
    assert_all_same(found, 3)
    assert rcnn("eval", "model.safetensors", "--data", data, "--json").json["highest_score"] == pytest.approx(
        found[0].scores[0], abs=1e-6
    )


def test_a_tensor_is_one_picture_in_torchvisions_layout_or_numpys():
    picture, detector = photograph(90, 70), load(untrained(), "cpu")
    tensors = [pil_to_tensor(picture), to_tensor(picture).requires_grad_(), torch.from_numpy(np.array(picture))]
    batch = torch.stack([to_tensor(picture)] * 2)
    assert_all_same([found for each in (picture, *tensors, batch) for found in detector.predict(each)], 6)
    grey = picture.convert("L")
    assert_all_same(detector.predict([grey, to_tensor(grey), pil_to_tensor(grey)[0]]), 3)
    with pytest.raises(InputError, match="Do not normalise"):
        detector.predict(to_tensor(picture) - 0.5)
    with pytest.raises(InputError, match=r"\[5, 70, 90\]"):
        detector.predict(torch.zeros(5, 70, 90, dtype=torch.uint8))


@pytest.mark.parametrize(("name", "mode"), [("pages.tif", "RGB"), ("pages.gif", "L"), ("pages.png", "RGB")])
def test_every_page_of_a_file_is_a_picture(name, mode, rcnn, capsys):
    pages = [photograph(width, 70).resize((90, 70)).convert(mode) for width in (80, 90, 100)]
    pages[0].save(name, save_all=True, append_images=pages[1:])
    assert rcnn("predict", untrained(), name, "-o", "out", "--threshold", 0.3, "--json").json["images"] == 3
    detector = load("model.safetensors", "cpu")
    for frame, found in enumerate(detector.predict(pages, 0.3)):
        assert [row["score"] for row in rows_in("out") if row["frame"] == frame] == found.scores.tolist() != []
        expected = save_image(Path("expected.jpg"), found.drawn_on(pages[frame]))
        assert Path(f"out/pictures/pages.frame{frame}.jpg").read_bytes() == expected.read_bytes()
    log_to_terminal()
    assert len(detector.predict(name)) == 1
    assert f"Only the first page of {name}" in capsys.readouterr().err


def test_a_tiffs_overview_and_a_photographs_second_view_are_not_pages():
    picture, small = photograph(90, 70), photograph(45, 35)
    small.encoderinfo = {"tiffinfo": {254: 1}}  # NewSubfileType: a copy of reduced size
    picture.save("a.tif", save_all=True, append_images=[small])
    picture.save("b.png", "MPO", save_all=True, append_images=[picture])
    assert Image.open("a.tif").n_frames == Image.open("b.png").n_frames == 2
    assert find_pages(["a.tif", "b.png"]) == [(Path("a.tif"), None), (Path("b.png"), None)]


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])  # a page's tags come before its pixels, or after them
def test_the_pages_before_a_damaged_one_are_kept(compression, rcnn):
    photograph(90, 70).save("cut.tif", compression=compression, save_all=True, append_images=[photograph(91, 70)])
    Path("cut.tif").write_bytes(Path("cut.tif").read_bytes()[:-9000])
    ran = rcnn("predict", untrained(), "cut.tif", "--no-pictures", "--json")
    assert (ran.json["images"], ran.json["damaged"]) == (1, ["cut.tif"])


def test_linked_folders_are_searched_once_and_loops_end():
    for name in ("photos/a.jpg", "photos/day/b.jpg", "camera/c.jpg", "beside.jpg"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    for link, target in {"linked": "camera", "same": "camera", "day/loop": "photos", "up": "."}.items():
        Path("photos", link).symlink_to(Path(target).resolve())
    found = [page.path.as_posix() for page in find_pages(["photos"])]
    assert found == ["photos/a.jpg", "photos/day/b.jpg", "photos/linked/c.jpg"]


def test_a_name_may_start_with_a_tilde(rcnn, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Path("home").mkdir()
    for name in ("~draft.jpg", "~root", "home/mine.jpg"):
        photograph(40, 30).save(name, "JPEG")
    shutil.move(untrained(), "~model.safetensors")
    arguments = ["~model.safetensors", "~draft.jpg", "~root", "~/mine.jpg", "-o", "~results", "--json"]
    assert rcnn("predict", *arguments).json["images"] == 3
    assert Path("~results/detections.json").exists()
    assert "no such image or folder: ~absent.jpg" in rcnn("predict", "~model.safetensors", "~absent.jpg", status=2).err
    assert "~absent.yaml is not a file" in rcnn("config", "--cfg", "~absent.yaml", status=2).err


@pytest.mark.parametrize(
    ("facts", "option", "expected"), [({}, [], 0.5), ({"threshold": 0.4}, [], 0.4), ({"threshold": 0.4}, [0.3], 0.3)]
)
def test_the_default_threshold_is_the_one_that_training_suggested(facts, option, expected, rcnn):
    photograph(90, 70).save("a.png")
    cli_overrides = ["--threshold", *option] if option else []
    ran = rcnn("predict", untrained(**facts), "a.png", "-o", "out", "--no-pictures", "--json", *cli_overrides)
    (every,) = load("model.safetensors", "cpu").predict("a.png")
    assert len({int((every.scores >= each).sum()) for each in (0, 0.3, 0.4, 0.5)}) >= 3
    assert [row["score"] for row in rows_in("out")] == [score for score in every.scores.tolist() if score >= expected]
    assert ran.json["threshold"] == expected


def test_a_picture_that_fills_the_limit_on_detections_is_mentioned(rcnn):
    photograph(90, 70).save("a.png")
    arguments = ["predict", untrained(), "a.png", "TEST.DETECTIONS_PER_IM", 3, "--no-pictures", "--threshold"]
    assert "1 image reached the limit of 3 detections" in rcnn(*arguments, 0.1).err
    assert "limit" not in rcnn(*arguments, 1).err
