"""Finding the annotation files of a folder or of a catalogue name."""

import json
from pathlib import Path

import pytest
from PIL import Image

from rcnn_cli.data.sources.catalog import CATALOGUE
from tests.scenes import TRAIN, check, split
from tests.support import GOLDEN, needs_shared, write_coco


def lay_out(json_path, image_folder, count):
    """Every split numbers its pictures alike, so that a wrong folder would not be noticed by their names."""
    written = write_coco(Path("scratch"), split(count, "p"), name=f"{count}.json")
    Path(image_folder).mkdir(parents=True, exist_ok=True)
    for picture in Path("scratch/images").iterdir():
        picture.rename(Path(image_folder, picture.name))
    Path(json_path).parent.mkdir(parents=True, exist_ok=True)
    written.rename(json_path)


@pytest.mark.parametrize(
    "layout",
    [
        [
            ("annotations/instances_train2017.json", "train2017"),
            ("annotations/instances_val2017.json", "val2017"),
            ("annotations/captions_val2017.json", "x"),
        ],
        [(f"{name}/_annotations.coco.json", name) for name in ("train", "valid", "test")],
        [(f"annotations/{name}.json", f"images/{name}") for name in ("train", "val")],
        [(f"annotations/{name}_annotations.json", f"{name}/images") for name in ("train", "val")],
        [("train.json", "Images"), ("val.json", "valid")],
        [("Train.json", "Train"), ("validation.json", "validation"), ("test.json", "test")],
    ],
)
def test_each_layout_is_understood(layout, rcnn):
    for (annotations, images), count in zip(layout, (5, 3, 2)):
        lay_out(f"data/{annotations}", f"data/{images}", count)
    summary, said = check(rcnn, "--data", "data")
    assert (summary["train"]["images"], summary["val"]["images"], said) == (5, 3, "")
    assert all(Image.open(picture).width > 400 for picture in summary["pictures"])


def test_catalogue_names_are_looked_up_under_the_data_root(rcnn, monkeypatch):
    assert "RCNN_DATA_ROOT" in check(rcnn, "--cfg", "e2e_faster_rcnn_R-50-FPN_1x", status=2)[1]
    for name, count in (("train", 4), ("val", 2)):
        lay_out(f"root/coco/annotations/instances_{name}2017.json", f"root/coco/{name}2017", count)
    monkeypatch.setenv("RCNN_DATA_ROOT", "root")
    assert check(rcnn, "--cfg", "e2e_faster_rcnn_R-50-FPN_1x")[0]["val"]["images"] == 2


@needs_shared
def test_the_catalogue_has_detectrons():
    for name, entry in json.loads((GOLDEN / "dataset_catalog.json").read_text()).items():
        assert CATALOGUE[name] == (entry["annotation_file"], entry["image_directory"], entry.get("image_prefix", ""))


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (["Annotations/a.xml", "JPEGImages/a.jpg"], "no annotation file"),
        (["a.json", "b.json"], "several files"),
        (["a.jpg"], "no annotation file"),
    ],
)
def test_a_folder_with_no_clear_annotations_is_told_what_is_read(files, said, rcnn):
    for name in files:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).touch()
    error = rcnn("train", "--data", "data", status=2).err
    assert said in error
    assert "reads COCO json" in error


def test_other_json_and_our_own_results_in_the_folder_do_not_confuse_it(rcnn):
    write_coco(Path("data"), split(4, "p"), "export.json")
    Path("data/train_config.json").write_text("{}")
    rcnn(*TRAIN, "--data", "data", "-o", "data/train_run")
    rcnn("eval", "data/train_run", "-o", "data/eval")
    assert check(rcnn, "--data", "data")[0]["train"]["images"] == 3
