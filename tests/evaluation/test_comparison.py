import json
from pathlib import Path

import pytest

import rcnn_cli
from tests.scenes import load, save
from tests.support import small_coco


def compare(rcnn, coco, a, b):
    files = [save("a.json", a), save("b.json", b), "--data", save("truth.json", coco)]
    return rcnn("compare", *files, "--json", "-o", "out").json


@pytest.fixture
def case():
    coco = small_coco([[[5, 5, 30, 30], [50, 40, 30, 30]]] * 20)
    return coco, [row | {"score": 0.9} for row in coco["annotations"]]


def test_a_gain_in_one_class_is_found_and_placed(rcnn, case):
    coco, perfect = case
    half_the_cats = [row for row in perfect if row["category_id"] == 2 or row["image_id"] <= 10]
    compared = compare(rcnn, coco, half_the_cats, perfect)
    difference = compared["difference"]
    assert difference["AP"] == pytest.approx(50 / 101 / 2) == compared["b"]["bbox"]["AP"] - compared["a"]["bbox"]["AP"]
    # The share of 20 cats that is found has a standard error of 0.115, and t is 2.09.
    cat, dog = difference["per_class"].values()
    assert (cat["high"] - cat["low"]) / 2 == pytest.approx(2.09 * 0.115, rel=0.15)
    assert (cat["better"], dog["better"], dog["low"], dog["high"]) == ("B", None, 0, 0)
    assert "B is better, by more than chance" in compared["verdict"]
    page = Path("out/comparison.html").read_text("utf-8")
    assert ("p11.png" in page, "p10.png" in page, compared["verdict"] in page) == (True, False, True)
    assert load("out/comparison.json") == compared
    assert compare(rcnn, coco, perfect, half_the_cats)["difference"]["high"] == pytest.approx(-difference["low"])


def test_one_more_find_could_be_chance(rcnn, case):
    coco, perfect = case
    compared = compare(rcnn, coco, perfect[1:], perfect)
    assert compared["difference"]["low"] < 0 < compared["difference"]["AP"]
    assert "On 20 images, that difference could be chance" in compared["verdict"]


def test_a_run_lends_its_data_to_a_results_file_and_is_level_with_its_own(rcnn, demo_run):
    found = rcnn_cli.evaluate(demo_run, device="cpu")["file"]
    ran = rcnn("compare", found, demo_run, "-o", "out")
    assert "+0.0 to +0.0" in ran.out
    assert "would overwrite" in rcnn("compare", "out/b/detections.json", demo_run, "-o", "out", status=2).err
    assert json.loads(Path("out/comparison.json").read_text())["difference"]["AP"] == pytest.approx(0, abs=1e-9)


@pytest.mark.slow
def test_runs_with_other_validation_images_are_not_compared(rcnn, demo_run, quick):
    rcnn(*quick, "SOLVER.MAX_ITER=1", "-o", "other")
    assert "Name one file for both with --data" in rcnn("compare", demo_run, "other", status=2).err


def test_five_wins_out_of_five_are_not_proof(rcnn):
    coco = small_coco([[[5, 5, 30, 30]]] * 5, names=["cat"])
    assert (
        compare(rcnn, coco, [], [row | {"score": 0.9} for row in coco["annotations"]])["difference"]["better"] is None
    )
