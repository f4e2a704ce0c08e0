import csv
from pathlib import Path

import pytest

from rcnn_cli.report.spreadsheet import as_text
from tests.results import score
from tests.support import small_coco


def suspects():
    with Path("out/suspects.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def clean_case():
    """Ten images with a dog and a cat, all of which the model finds."""
    coco = small_coco([[[5, 5, 30, 30], [50, 40, 30, 30]]] * 10, (200, 80))
    return coco, [row | {"score": 0.9} for row in coco["annotations"]]


def test_each_kind_of_mistake_is_listed_once_with_its_mending(rcnn):
    coco, found = clean_case()
    rows = coco["annotations"]
    rows[0]["category_id"] = 1
    rows[2]["bbox"] = [5, 5, 60, 35]
    rows.append({"id": 21, "image_id": 3, "category_id": 1, "bbox": [150, 10, 30, 30]})
    found.append(found[7] | {"category_id": 2, "score": 0.6})  # the unlabelled cat might be a dog
    del rows[7]
    score(rcnn, coco, found)
    columns = ("file_name", "label", "suggested", "x", "width", "suggested_width", "annotation")
    listed = suspects()
    assert sorted([row["kind"], *(row[column] for column in columns)] for row in listed) == [
        ["loose_box", "p2.png", "dog", "dog", "5.0", "60.0", "30.0", "3"],
        ["missing", "p4.png", "", "cat", "50.0", "30.0", "30.0", ""],
        ["spurious", "p3.png", "cat", "", "150.0", "30.0", "", "21"],
        ["wrong_class", "p1.png", "cat", "dog", "5.0", "30.0", "30.0", "1"],
    ]
    assert listed == sorted(listed, key=lambda row: -float(row["score"]))


def test_right_labels_crowds_and_a_model_that_finds_nothing_raise_no_suspicion(rcnn):
    coco, found = clean_case()
    rows = coco["annotations"]
    rows.append({"id": 21, "image_id": 1, "category_id": 1, "bbox": [100, 0, 100, 80], "iscrowd": 1})
    found.append({"image_id": 1, "category_id": 1, "bbox": [150, 10, 30, 30], "score": 0.9})
    rows.append(rows[0] | {"id": 22, "category_id": 1, "bbox": [6, 6, 30, 30]})  # a cat on the dog's back
    for detections in ([*found, rows[-1] | {"score": 0.6}], []):
        score(rcnn, coco, detections)
        assert suspects() == []


def test_names_stay_text_in_a_spreadsheet(rcnn):
    coco, found = clean_case()
    coco["categories"] = [{"id": 1, "name": '=HYPERLINK("x"),猫'}, {"id": 2, "name": "007"}]
    coco["images"][0]["file_name"] = "@p\n1.png"
    coco["annotations"][0]["category_id"] = 1
    score(rcnn, coco, found)
    [row] = suspects()
    assert (row["file_name"], row["label"], row["suggested"]) == ("'@p\n1.png", '\'=HYPERLINK("x"),猫', "'007")
    assert Path("out/suspects.csv").read_bytes().startswith(b"\xef\xbb\xbfrank,")


@pytest.mark.parametrize("name", ["+1", "-x", "\t=1", "1-2", "1e5", "3/4", "TRUE", "'a", "123456789012345678"])
def test_what_a_spreadsheet_would_change_is_marked(name):
    assert [as_text(each) for each in (name, "12", "0001.jpg", "a=b")] == [f"'{name}", "12", "0001.jpg", "a=b"]
