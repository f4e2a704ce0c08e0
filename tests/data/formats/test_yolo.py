"""YOLO's labels, descriptions and layouts."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rcnn_cli.data.segmentation import parse_mask
from rcnn_cli.messages import InputError
from tests.labelled import LINE, LINE_BOX, boxes_by_image, read_split, splits_of, write
from tests.scenes import BRIEF, check, names_of, scene

YAML = "train: images/train\nnames: [cat, dog]\n"


def one_image(labels, description=YAML):
    return write({"data.yaml": description, "images/train/a.png": None, "labels/train/a.txt": labels})


def three_splits(description, pattern="{kind}/{split}"):
    files = {"data.yaml": description + "\nnames: {0: cat}"}
    for split, count in (("train", 3), ("valid", 2), ("test", 1)):
        for number in range(count):
            files[f"{pattern.format(kind='images', split=split)}/{number}.png"] = None
            files[f"{pattern.format(kind='labels', split=split)}/{number}.txt"] = LINE
    return write(files)


def counts(data="data"):
    return {split: len(read_split(data, split)[0].objects) for split in splits_of(data)}


def test_boxes_and_polygons_become_pixels():
    one_image(LINE + "1 0.25 0.25 0.75 0.25 0.25 0.75")
    dataset, _ = read_split(**{"MODEL.MASK_ON": True})
    assert dataset.objects.boxes_xywh.tolist() == [LINE_BOX, [16, 12, 32, 24]]
    assert (dataset.objects.labels.tolist(), dataset.objects.areas.tolist()) == ([1, 2], [16 * 24, 32 * 24 / 2])
    assert parse_mask(dataset.objects.masks.row(1)) == [[16, 12, 48, 12, 16, 36]]


@pytest.mark.parametrize(
    "labels",
    [
        ("\r\n" + LINE).encode("utf-8-sig"),
        LINE.encode("utf-16"),
        "0.0\t5e-1  .5 0.25 0.5 ",
        "0,0.5,0.5,0.25,0.5",
        "0, 0.5, 0.5, 0.25, 0.5,",
        "0 0,5 0,5 0,25 0,5",
        "# checked\n0 0.5 0.5 0.25 0.5 0.93",
    ],
)
def test_a_line_reads_the_same_however_it_was_saved(labels):
    one_image(labels)
    assert read_split()[0].objects.boxes_xywh.tolist() == [LINE_BOX]


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        ("0 32 24 16 24", "error: .* 1 line that cannot be read .a.txt:1 is not in fractions"),
        (LINE * 2 + "0 0.5 0.5", "warning: .*a.txt:3 has 3 numbers"),
        (LINE * 2 + "0 nan 0.5 0.1 0.1", "warning: .*a.txt:3 is not all numbers"),
        ("0.5 0.5 0.25 0.5 1", "error: .*does not start with a class number"),
        (LINE + "2 0.5 0.5 0.1 0.1", "error: .*with no name .2 in a.txt:2"),
        ("0 0.5 0.5 0.25 0.5 0.4 0.4 1 0.6 0.6 1", "error: .*kpt_shape"),
        (b"0 0.5 \xff", "error: .*not UTF-8"),
    ],
)
def test_a_faulty_line_is_named(labels, said):
    one_image(labels)
    assert re.search(said, read_split()[1])


def test_a_pose_gives_its_box_and_is_not_taken_for_a_polygon():
    one_image("0 0.5 0.5 0.25 0.5 0.1 0.1 0.9 0.9", YAML + "kpt_shape: [2, 2]")
    assert read_split()[0].objects.boxes_xywh.tolist() == [LINE_BOX]


def test_zeros_mark_a_missing_point():
    one_image("0 0.5 0.5 1 1 0 0.5 0 0 -1 -1", YAML + "kpt_shape: [3, 2]")
    points = read_split(**{"MODEL.KEYPOINTS_ON": True})[0].objects.keypoints
    assert points.tolist() == [[[0, 24, 2], [0, 0, 0], [0, 0, 0]]]


@pytest.mark.parametrize(
    ("labels", "is_doubted"),
    [
        ("0 0.7 0.5 0.2 0.4 0.65 0.4 0.75 0.6 0 0", True),
        ("0 0.7 0.5 0.2 0.4 0.65 0.4 0.98 0.75 0.6 0.97", True),
        ("0 0.4 0.4 0.5 0.4 0.5 0.5 0.4 0.5", False),
        ("0 0.4 0.4 0.5 0.4 0.5 0.5\n0 0.8 0.4 0.9 0.4 0.9 0.5", False),
    ],
    ids=["two columns", "confidences", "an oriented box", "triangles"],
)
def test_polygons_that_could_be_poses_are_pointed_out(labels, is_doubted):
    one_image(labels)
    assert ("kpt_shape" in read_split()[1]) == is_doubted


def test_class_names_stay_text_and_no_script_is_run():
    script = "download: !!python/object/apply:os.mkdir [ran]"
    one_image(LINE, f"train: images/train\nval:\nnames: [no, 007, 1.10]\n{script}")
    assert read_split()[0].classes == ("no", "007", "1.10")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("description", "said"),
    [
        (YAML + "nc: 3", "has 3 classes, and names 2"),
        ("train: images/train\nnames:\n  0: cat\n  0: dog", "line 3 sets `0`"),
        ("train: pictures\nnames: [cat]", "names pictures, which is not here"),
        ('train: "C:\\Users\\x"\nnames: [cat]', "single quotes"),
        (YAML + "a: &a [*a]", "over 100,000 values"),
        (YAML + "#" * (1 << 20), "too large"),
    ],
    ids=range(6),
)
def test_a_faulty_description_is_refused(description, said):
    one_image(LINE, description)
    with pytest.raises(InputError, match=said):
        read_split("data/data.yaml")


def test_a_description_whose_paths_lead_nowhere_still_names_the_classes():
    one_image(LINE, "Train: /content/gone.txt\rnames: [cat, dog]")
    dataset, said = read_split()
    assert (dataset.classes, boxes_by_image(dataset)) == (("cat", "dog"), {"images/train/a.png": [LINE_BOX]})
    assert "the folder is read as it lies" in said


@pytest.mark.parametrize(
    ("description", "pattern"),
    [
        ("train: ../train/images\nval: ../valid/images\ntest: ../test/images", "{split}/{kind}"),
        ("path: ../datasets/pets\ntrain: [images/train]\nval: images/valid", "{kind}/{split}"),
        ("train: D:\\test\\train\\images\nval: D:\\test\\valid\\images", "{split}/{kind}"),
        ("path: /content/my/pets\ntrain: train\nvalidation: valid\ntest: test", "pets/{split}/{kind}"),
    ],
)
def test_paths_of_another_machine_lead_to_the_splits_here(description, pattern):
    three_splits(description, pattern)
    assert counts() == counts("data/data.yaml") == {"train": 3, "val": 2, "test": 1}


def test_a_path_that_leads_both_above_and_beside_the_description_is_refused():
    write({"train/images/a.png": None, "inner/train/images/b.png": None, "inner/data.yaml": "train: ../train/images"})
    with pytest.raises(InputError, match="Give the full path"):
        splits_of("data/inner/data.yaml")


def test_a_split_may_name_one_picture_and_a_second_label_file_is_pointed_out():
    one_image(LINE, "train: [images/train, images/x/img/b.png]\nnc: 2")
    write({"images/x/img/b.png": None, "labels/x/img/b.txt": LINE, "images/train/a.txt": "1 0.1 0.1 0.1 0.1"})
    dataset, said = read_split()
    assert boxes_by_image(dataset) == {"images/train/a.png": [LINE_BOX], "images/x/img/b.png": [LINE_BOX]}
    assert "1 label file at odds with another for the same picture (images/train/a.txt)" in said


def test_a_lost_split_is_named_and_not_replaced_by_another():
    write({"images/a.png": None, "labels/a.txt": LINE, "data.yaml": "train: images\nval: valid/images\nnc: 1"})
    assert list(splits_of("data")) == ["train"]
    assert "valid/images, which is not here" in read_split()[1]


@pytest.mark.parametrize("pattern", ["{kind}/{split}", "{split}/{kind}", "{split}"])
def test_a_folder_needs_no_description(pattern):
    (three_splits("", pattern) / "data.yaml").unlink()
    assert read_split()[0].classes == ("0",)
    write({"classes.txt": "cat\r\ndog\r\n\r\n"})
    assert counts() == {"train": 3, "val": 2, "test": 1}
    one_split = Path("data", pattern.format(kind="images", split="valid"))
    assert (read_split(one_split)[0].classes, counts(one_split)) == (("cat", "dog"), {"val": 2})


def test_darknets_lists_are_followed_and_missing_images_can_be_skipped():
    lists = {"train.txt": "x64/data/obj/a.png\nx64/data/obj/gone.png", "obj.names": "cat"}
    description = "classes = 1\ntrain = data/train.txt\nvalid = data/train.txt\nnames = data/obj.names"
    write({"obj.data": description, "shots/a.png": None, "shots/a.txt": LINE, "shots/unlisted.png": None, **lists})
    assert list(splits_of("data")) == ["train"]
    assert "error" in (said := read_split()[1])
    assert "SKIP_MISSING_IMAGES" in said
    dataset, said = read_split(SKIP_MISSING_IMAGES=True)
    assert (boxes_by_image(dataset), "error" in said, "gone.png" in said) == ({"shots/a.png": [LINE_BOX]}, False, True)


def test_an_image_with_no_labels_is_background_and_labels_with_no_image_are_named():
    one_image(LINE)
    write({"images/train/b.png": None, "labels/train/c.txt": LINE, "images/train/._a.png": "junk"})
    dataset, said = read_split()
    assert boxes_by_image(dataset) == {"images/train/a.png": [LINE_BOX], "images/train/b.png": []}
    assert "no label file (images/train/b.png)" in said
    assert "missing (labels/train/c.txt)" in said


def test_fractions_are_of_the_upright_picture_unless_told_otherwise():
    exif = Image.Exif()
    exif[0x0112] = 6
    scene("a").save(one_image(LINE) / "images/train/a.png", exif=exif)
    np.testing.assert_allclose(read_split()[0].objects.boxes_xywh, [[18, 16, 12, 32]])
    np.testing.assert_allclose(read_split(EXIF="stored")[0].objects.boxes_xywh, [LINE_BOX])


def test_a_coco_file_in_the_folder_comes_first(shapes):
    shutil.copytree(shapes, "data")
    write({"data.yaml": "train: images\nnc: 1", "labels/val_001.txt": LINE})
    assert splits_of("data") == {"train": Path("data/train.json"), "val": Path("data/val.json")}
    assert "images/val_001.jpg" in names_of(read_split("data/data.yaml")[0])


def test_check_names_the_test_split(rcnn):
    three_splits("train: images/train\nval: images/valid")
    summary, said = check(rcnn, "--cfg", "demo", "--data", "data/data.yaml")
    assert [summary[split]["images"] for split in ("train", "val", "test")] == [3, 2, 1]
    assert "--split test" in said


@pytest.mark.slow
def test_a_run_trains_resumes_after_a_move_and_is_scored_on_each_split(rcnn):
    three_splits("train: images/train\nval: images/valid")
    rcnn(*BRIEF, "--data", "data", "-o", "run")
    for split, count in (("train", 3), ("val", 2), ("test", 1)):
        for data in ([], ["--data", "data/data.yaml"]):
            scores = rcnn("eval", "run", "--split", split, *data, "--json").json
            assert (scores["images"], scores["scored"]["split"]) == (count, split)
    Path("data").rename("moved")
    assert rcnn(*BRIEF, "SOLVER.MAX_ITER=2", "--data", "moved", "-o", "run", "--json").json["resumed_from"] == 1
    rcnn("dump-blobs", "--cfg", "demo", "--data", "moved", "--image", "1.png")
    assert rcnn("inspect-anchors", "--cfg", "demo", "--data", "moved", "--json").json["coverage"]["boxes"] == 3
