"""Finding the annotation files and their pictures."""

import os
from pathlib import Path

import pytest

from rcnn_cli.data.sources.folder_layouts import Source, training_file, validation_file
from rcnn_cli.data.sources.image_folders import find_images
from rcnn_cli.messages import InputError
from tests.scenes import load, numbered, read, save, write_set


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"images": []}')


@pytest.mark.parametrize(
    ("file", "names", "right", "decoys"),
    [
        ("val.json", ["1.png"], ["images/1.png"], ["val_preview/1.png", "images/val_masks/1.png", "data/1.png"]),
        ("val.json", ["1.png", "2.png"], ["images/1.png", None], ["val_vis/1.png", "val_vis/2.png"]),
        ("val.json", ["1.png"], [None], ["val_preview/1.png", "images/2.png"]),
        ("val.json", ["1.png"], ["images/1.png"], [f"{name}/1.png" for name in ("val_labels", "valGT", "eval", "dev")]),
        ("annotations/val.json", ["1.png"], ["images/1.png"], ["annotations/val/1.png", "annotations/1.png"]),
        ("annotations/val.json", ["1.png"], ["images/val/1.png"], ["annotations/val/1.png", "images/1.png"]),
        ("annotations/val.json", ["1.png"], ["annotations/val/1.png"], ["images/2.png"]),
        ("eval.json", ["1.png"], ["eval/1.png"], ["images/1.png"]),
        ("test.json", ["1.png"], ["images/1.png"], ["test1/1.png"]),
        ("valset.json", ["1.png"], ["val_images/1.png"], ["images/1.png"]),
        ("val.json", ["1.png"], ["val_rgb/1.png"], []),
        ("annotations/instances_Batch 2.json", ["1.png"], ["images/Batch 2/1.png"], ["images/Batch 1/1.png"]),
        ("annotations/instances_Validation.json", ["1.png"], ["images/Validation/1.png"], ["images/Train/1.png"]),
        ("a.json", ["C:\\me\\x\\1.png", "/data/up/2.png"], ["images/x/1.png", "images/2.png"], ["images/1.png"]),
        ("a.json", ["/day/1.png", "/night/1.png"], [None, None], ["images/1.png"]),
        ("a.json", ["day/1.png", "day/2.png"], ["images/day/1.png", None], ["images/2.png"]),
        ("a.json", ["~1.png"], ["images/~1.png"], []),
    ],
)
def test_pictures_come_from_the_folder_that_is_meant(file, names, right, decoys):
    touch(file, *filter(None, right), *decoys)
    found = find_images(Source(Path(file)), names)[1]
    assert [os.path.relpath(path).decode() if path else None for path in found] == right


def test_two_folders_that_could_be_meant_are_named():
    touch("val.json", "val_rgb/1.png", "val_depth/1.png")
    with pytest.raises(InputError, match=r"val_depth, .*val_rgb"):
        find_images(Source(Path("val.json")), ["1.png"])


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("trainset.json", "valset.json"),
        ("TrainData.json", "ValidationData.json"),
        ("train_tracks_train.json", "train_tracks_val.json"),
        ("blood_test.json", "blood_test_val.json"),
        ("train_val.json", "minival.json"),
        ("train1.json", "val1.json"),
        ("interval.json", None),
    ],
)
def test_a_files_name_gives_its_split(train, val):
    touch(*filter(None, (train, val)))
    assert (training_file(Path()), validation_file(Path())) == (Path(train), val and Path(val))


@pytest.mark.parametrize(
    ("file", "images"),
    [
        ("test1/a.json", 2),
        ("d/blood_test.json", 2),
        ("d/dev_board.json", 2),
        ("valid/a.json", 20),
        ("d/valset.json", 20),
    ],
)
def test_a_folder_is_scored_whole_only_if_it_is_plainly_validation_data(file, images, rcnn):
    save("found.json", [row | {"score": 1} for row in write_set(file, numbered(20))["annotations"]])
    assert rcnn("eval", "--detections", "found.json", "--data", Path(file).parent, "--json").json["images"] == images


def test_lvis_addresses_linked_folders_and_a_leading_tilde():
    write_set("lvis.json", ["train2017/1.png", "val2017/2.png", "val2017/3.png"], "elsewhere")
    coco = load("lvis.json")
    for image in coco["images"]:
        image["coco_url"] = "http://images.example/" + image.pop("file_name")
    save("~nobody here/lvis_v1_val.json", coco)
    for name in ("train2017", "val2017"):
        Path("~nobody here", name).symlink_to(Path("elsewhere", name).absolute())
    data = read("~nobody here")[0]
    assert len(data.train.images) + len(data.val.images) == 3
    with pytest.raises(InputError, match="does not exist"):
        read("~nobody else")
