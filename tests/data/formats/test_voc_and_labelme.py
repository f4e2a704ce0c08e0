"""The formats that name a class with each object, and the folders that they come in."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest
from hotcoco import mask as rle_ops
from PIL import Image

from rcnn_cli.data.segmentation import as_rle, parse_mask
from tests.labelled import boxes_by_image, labelme, read_split, shape, splits_of, voc, write
from tests.scenes import BRIEF, names_of, save, scene
from tests.support import slow_but

CAT, CAT_BOX = ("cat", 11, 21, 30, 40), [10, 20, 20, 20]


def as_base64(image):
    image.save(content := io.BytesIO(), "PNG")
    return base64.b64encode(content.getvalue()).decode()


def test_voc_counts_from_one_and_a_part_is_no_object():
    hand = "<part><name>paw</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
    write({"a.png": None, "a.xml": voc(CAT, size=(0, 0)).replace("<object>", "<object>" + hand)})
    dataset, said = read_split()
    assert (boxes_by_image(dataset), dataset.classes, said) == ({"a.png": [CAT_BOX]}, ("cat",), "")
    assert dataset.images.sizes.tolist() == [[64, 48]]


def test_cvats_boxes_are_edges_from_zero_and_may_be_rotated():
    source = "<source><database>Unknown</database><annotation>Unknown</annotation><image>Unknown</image></source>"
    turn = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    text = voc(("cat", 10, 20, 50, 30), ("cat", 0, 20.5, 10, 30.5)).replace("<size>", source + "<size>")
    write({"a.png": None, "a.xml": text.replace("</object>", turn + "</object>", 1)})
    assert boxes_by_image(read_split()[0]) == {"a.png": [[25, 5, 10, 40], [0, 20.5, 10, 10]]}


def test_classes_that_differ_only_in_case_are_pointed_out():
    write({"a.png": None, "a.xml": voc(CAT, ("Cat", 1, 1, 9, 9), ("dog", 1, 1, 9, 9))})
    assert "differ only in case (Cat, cat)" in read_split()[1]


def test_image_sets_give_the_splits_and_all_of_them_the_classes():
    for name in "abcd":
        labels = voc((f"class {name}", *CAT[1:]))
        write(
            {f"JPEGImages/{name}.png": None, f"SegmentationClass/{name}.png": None, f"Annotations/{name}.xml": labels}
        )
    write({"trainval.txt": "a\nb\n", "val.txt": "b\n", "test.txt": "c", "cat_train.txt": "d -1"}, "data/ImageSets/Main")
    found = {split: names_of(read_split("data", split)[0]) for split in splits_of("data")}
    assert found == {"train": {"JPEGImages/a.png"}, "val": {"JPEGImages/b.png"}, "test": {"JPEGImages/c.png"}}
    dataset, said = read_split()
    assert dataset.classes == ("class a", "class b", "class c")
    assert "in no split (Annotations/d.xml)" in said


def test_a_renamed_pair_stays_together_and_a_lost_picture_is_not_replaced_by_its_namesake():
    write({"x/1.png": None, "x/1.xml": voc(CAT, picture="2.png"), "x/2.png": None, "x/2.xml": voc()})
    write({"x/other.xml": voc(CAT, picture="C:\\3.png"), "x/3.png": None, "y/1.xml": voc(CAT, picture="1.png")})
    dataset, said = read_split()
    assert boxes_by_image(dataset) == {"x/1.png": [CAT_BOX], "x/2.png": [], "x/3.png": [CAT_BOX]}
    assert "1 image missing (y/1.png)" in said


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('<!DOCTYPE a [<!ENTITY a "cat">]>' + voc(("&a;", 1, 1, 9, 9)), "declares XML entities"),
        ("<annotation>" + "<a>" * 101 + "</a>" * 101 + "</annotation>", "nested too deeply"),
        (voc(CAT) + " " * (16 << 20), "too large"),
        (voc(CAT)[:-5], "not valid XML"),
        (voc(("cat", 0.1, 0.1, 0.5, 0.5)), "a.xml:1 is in fractions"),
        (voc(("cat", "", 1, 5, 5)), "a.xml:1 lacks one of the four corners"),
        (voc(CAT, size=(128, 96)), "is 64x48, not 128x96"),
    ],
    ids=range(7),
)
def test_faulty_xml_is_refused(content, said):
    write({"a.png": None, "a.xml": content})
    assert said in read_split()[1].partition("error")[2]


@pytest.mark.parametrize("official", slow_but([[]], [[], ["--official"]]))
@pytest.mark.parametrize(
    ("extra", "expected"),
    [([], 1), ([[30, 0, 30, 40]], 1), ([[30, 0, 30, 40], [31, 0, 29, 40]], 1), ([[40, 10, 5, 5]], 0.5)],
    ids=["missed", "found", "found twice", "a stray box within it"],
)
def test_a_difficult_object_is_neither_right_nor_wrong(extra, expected, official, rcnn):
    write({"a.png": None, "a.xml": voc(CAT, ("cat", 31, 1, 60, 40, True))}, "val")
    scored = [(CAT_BOX, 0.5), *((box, 0.9) for box in extra)]
    save("found.json", [{"image_id": 1, "category_id": 1, "bbox": box, "score": score} for box, score in scored])
    scores = rcnn("eval", "--detections", "found.json", "--data", "val", "--json", *official).json["bbox"]
    cat = scores["per_class"]["cat"]
    assert (scores["AP"], cat["precision"]) == pytest.approx((expected, expected))
    assert (cat["objects"], cat["recall"], scores["lost"]["missed"]["count"]) == (1, 1, 0)


def test_labelmes_shapes_become_objects():
    patch = Image.fromarray(np.array([[1, 0, 0], [1, 1, 1]], np.uint8))
    shapes = [
        shape("box", "rectangle", [[30, 40], [10, 20]]),
        shape("ball", "circle", [[20, 20], [23, 24]]),
        shape("pair", "polygon", [[0, 0], [4, 0], [0, 4]], group_id=0),
        shape("blob", "mask", [[5, 7], [7, 8]], mask=as_base64(patch), group_id=0),
        shape("pair", None, [[10, 10], [14, 10], [10, 14]], group_id=0),
        shape("nose", "point", [[1, 1]]),
        shape("__ignore__", "rectangle", [[0, 0], [9, 9]]),
    ]
    write({"a.png": None, "a.json": labelme(*shapes, imagePath="..\\old\\a.png"), "notes.json": "[]"})
    dataset, said = read_split(**{"MODEL.MASK_ON": True})
    assert boxes_by_image(dataset) == {"a.png": [CAT_BOX, [15, 15, 10, 10], [0, 0, 14, 14], [5, 7, 3, 2]]}
    assert dataset.classes == ("ball", "blob", "box", "pair")
    np.testing.assert_allclose(dataset.objects.areas, [400, np.pi * 25, 16, 4], rtol=0.01)
    pixels = rle_ops.decode(as_rle(parse_mask(dataset.objects.masks.row(3)), 64, 48))
    assert np.argwhere(pixels).tolist() == [[7, 5], [8, 5], [8, 6], [8, 7]]
    assert "a.json:6 point, a.json:7 __ignore__" in said


@pytest.mark.parametrize("other", ["images", "depth", "labels"])
def test_of_namesakes_the_picture_is_the_one_that_the_stated_path_leads_to(other):
    labels = labelme(shape("cat", "rectangle", [[10, 20], [30, 40]]), imagePath="..\\raw\\1.png")
    write({"raw/1.png": None, f"{other}/1.png": None, "labels/1.json": labels})
    dataset, said = read_split()
    assert (boxes_by_image(dataset), said) == ({"raw/1.png": [CAT_BOX]}, "")


def test_a_picture_inside_its_label_file_is_read_and_the_folder_left_as_it_is():
    write({"train.json": labelme(shape("cat", "rectangle", [[1, 1], [9, 9]]), imageData=as_base64(scene("a")))})
    dataset, _ = read_split()
    assert Image.open(dataset.images.paths[0]).tobytes() == scene("a").tobytes()
    assert list(Path("data").iterdir()) == [Path("data/train.json")]


@pytest.mark.slow
def test_a_folder_with_no_splits_is_scored_on_what_training_held_out(rcnn):
    for number in range(12):
        write({f"{number}.png": None, f"{number}.xml": voc(CAT, ("cat", 31, 1, 60, 40, True))})
    held = rcnn(*BRIEF, "--data", "data", "-o", "data/run", "--json").json["metrics"]["images"]
    assert 0 < held < 6
    assert rcnn("eval", "data/run", "--data", "data", "-o", "scored", "--json").json["images"] == held
    assert rcnn("eval", "--detections", "scored/detections.json", "--data", "data", "--json").json["images"] == held
    assert rcnn("eval", "data/run", "--split", "train", "--json").json["images"] == 12 - held
    assert "no test split" in rcnn("eval", "data/run", "--split", "test", status=2).err
