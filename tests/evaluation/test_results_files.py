"""Results files from other tools, LVIS's rules, and scoring at scale."""

import json
from pathlib import Path

import hotcoco
import numpy as np
import pytest

from rcnn_cli.metrics import crowded, overlaps
from rcnn_cli.weights.checkpoint import read_tensors
from tests.results import outline, random_case, score
from tests.scenes import BRIEF, load, numbered, save, write_set
from tests.support import ROOT, small_coco

BOXES = [[4, 6, 20, 14], [10, 20, 24, 30]]


def exact_case():
    """Annotations with masks, and detections that are those annotations."""
    coco = small_coco([[box] for box in BOXES], names=["cat"])
    for row in coco["annotations"]:
        row["segmentation"] = outline(row["bbox"])
    return coco, [row | {"score": 0.9} for row in coco["annotations"]]


@pytest.mark.parametrize(
    "naming",
    [
        lambda id: {"image_id": 3 - id, "file_name": f"p{id}.png"},
        lambda id: {"file_name": f"D:\\shots\\p{id}.png"},
        lambda id: {"image_id": f"p{id}"},
        lambda id: {"image_id": id} if id == 1 else {"image_id": 9, "file_name": "p2.png"},
    ],
)
def test_detections_go_by_their_file_names(naming, rcnn):
    coco = small_coco([BOXES[:1], BOXES[1:]], names=["cat"])
    detections = [naming(id) | {"category_id": 1, "bbox": box, "score": 1} for id, box in enumerate(BOXES, 1)]
    assert score(rcnn, coco, detections).json["bbox"]["AP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("convert", "said"),
    [
        (lambda x, y, w, h: [x, y, x + w, y + h], "two corners"),  # none of these runs past the border
        (lambda x, y, w, h: [x / 100, y / 80, w / 100, h / 80], "fractions"),
        (lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], "a centre"),
    ],
)
def test_detections_in_another_box_format_are_refused(convert, said, rcnn):
    coco = small_coco([[[20, 15, 24, 20]]] * 6)
    detections = [row | {"bbox": convert(*row["bbox"]), "score": 1} for row in coco["annotations"]]
    assert said in score(rcnn, coco, detections, status=2).err


@pytest.mark.parametrize("empty", [[], None, [[]], [[1, 1, 2, 2]], ""])
def test_an_empty_mask_is_a_false_detection_and_no_more(empty, rcnn):
    coco = small_coco([BOXES], names=["cat"])
    for row in coco["annotations"]:
        row["segmentation"] = outline(row["bbox"])
    first, second = coco["annotations"]
    figures = score(rcnn, coco, [first | {"score": 0.9, "segmentation": empty}, second | {"score": 0.8}]).json
    assert (figures["bbox"]["AP"], figures["segm"]["AP"]) == pytest.approx((1, 0.5 * 51 / 101))


@pytest.mark.parametrize("more", [{}, {"file_name": "p1.png"}])
def test_a_class_name_may_be_in_another_case(more, rcnn):
    detection = {"image_id": 1, "category_id": 7, "name": "Cat", "bbox": BOXES[0], "score": 1} | more
    assert score(rcnn, small_coco([BOXES[:1]], names=["cat"]), [detection]).json["bbox"]["AP"] == pytest.approx(1)


def test_precision_and_recall_at_a_chosen_threshold(rcnn):
    coco = small_coco([BOXES], names=["cat"])
    first, second = coco["annotations"]
    detections = [first | {"score": 0.9}, first | {"score": 0.6, "bbox": [70, 60, 9, 9]}, second | {"score": 0.3}]
    for threshold, expected in ((0.95, (None, 0)), (0.7, (1, 0.5)), (0.6, (0.5, 0.5)), (0, (2 / 3, 1))):
        figures = score(rcnn, coco, detections, "--threshold", threshold).json["bbox"]
        row = figures["per_class"]["cat"]
        assert (row["precision"], row["recall"]) == expected
        assert (figures["threshold"], figures["best_threshold"]) == (threshold, 0.3)
    assert "from 0 to 1" in score(rcnn, coco, detections, "--threshold", "nan", status=2).err


def test_the_weights_keep_the_threshold_that_their_evaluation_suggested(rcnn):
    fixture = ROOT / "tests" / "fixtures" / "format_1"
    data = ["--data", fixture / "data" / "train.json", "--val", fixture / "data" / "train.json"]
    settings = [f"TRAIN.WEIGHTS={fixture / 'run'}", "SOLVER.MAX_ITER=1", "SOLVER.BASE_LR=1e-9"]
    rcnn("train", "--cfg", fixture / "run", *data, *settings, "--device", "cpu", "-o", "run")
    suggested = rcnn("eval", "run", "--json").json["bbox"]["threshold"]
    assert 0 < suggested < 1
    for name in ("best", "final"):
        assert read_tensors(Path(f"run/model_{name}.safetensors"))[1]["threshold"] == suggested


def test_a_result_says_what_it_scored_and_no_local_path(rcnn):
    coco = write_set("private/valid/all.json", numbered(10))
    for image in coco["images"]:
        image["file_name"] = str(Path("private/valid/images", image["file_name"]).absolute())
    save("private/valid/all.json", coco)
    rcnn(*BRIEF, "--data", "private/valid", "-o", "mine", "TEST.SCORE_THRESH=0.99")
    assert "threshold" not in read_tensors(Path("mine/model_best.safetensors"))[1]
    rcnn("eval", Path("mine").absolute(), "--data", "private/valid/all.json", "-o", "whole")
    rcnn("eval", "--detections", "whole/detections.json", "--data", "private/valid/all.json", "-o", "file")
    weights = "mine/model_best.safetensors"
    for folder, model, split in (
        ("mine", weights, "held out"),
        ("whole", weights, "val"),
        ("file", "detections.json", "val"),
    ):
        assert load(f"{folder}/metrics.json")["scored"] == {"model": model, "data": "valid/all.json", "split": split}
        page = Path(folder, "report.html").read_text()
        assert (model in page, "img_00" in page, "private" in page) == (True, True, False)


def test_a_file_of_only_images_gets_detections_with_the_models_ids(rcnn):
    coco = write_set("data/a.json", numbered(2))
    rcnn(*BRIEF, "--data", "data", "-o", "run")
    rcnn("eval", "run", "--data", save("data/b.json", {"images": coco["images"]}), "-o", "out")
    assert {row["category_id"] for row in load("out/detections.json")} == {1}


@pytest.mark.parametrize("seed", range(3))
def test_lvis_gets_the_figures_of_a_scorer_made_for_it(seed, rcnn):
    coco, detections = random_case(seed, images=8, objects=4, classes=9)
    rng = np.random.default_rng(seed)
    for image in coco["images"]:
        present = {row["category_id"] for row in coco["annotations"] if row["image_id"] == image["id"]}
        image["neg_category_ids"] = [id for id in range(1, 10) if id not in present and rng.random() < 0.4]
        image["not_exhaustive_category_ids"] = [id for id in present if rng.random() < 0.4]
    for category in coco["categories"]:
        category["frequency"] = "rcf"[category["id"] % 3]
    ours = score(rcnn, coco, detections, *["--official"] * (seed == 2)).json
    for task in ("bbox", "segm"):
        truth = hotcoco.COCO("truth.json")
        theirs = hotcoco.COCOeval(truth, truth.load_res("found.json"), task, lvis_style=True)
        theirs.run()
        names = ["AP", "AP50", "AP75", "APs", "APm", "APr", "APc", "APf"]
        assert [ours[task][name] for name in names] == pytest.approx([theirs.get_results()[name] for name in names])


def test_lvis_counts_300_detections_an_image_of_all_classes_together(rcnn):
    coco = small_coco([[[4 * (place % 20), 4 * (place // 20), 3, 3] for place in range(400)]])
    coco["images"][0] |= {"neg_category_ids": [], "not_exhaustive_category_ids": []}
    figures = score(rcnn, coco, [row | {"score": 1 / row["id"]} for row in coco["annotations"]]).json
    assert (figures["rules"], figures["bbox"]["AR100"]) == ("LVIS", pytest.approx(300 / 400))


@pytest.mark.parametrize("seed", range(3))
def test_an_image_scored_in_pieces_gets_the_figures_of_the_whole(seed, rcnn, monkeypatch):
    coco, detections = random_case(seed, images=2, objects=60, classes=3)
    coco["annotations"][5]["iscrowd"] = 1
    whole, pieces, clusters = score(rcnn, coco, detections).json, [], crowded._clusters
    monkeypatch.setattr(crowded, "MOST_PAIRS", 500)
    monkeypatch.setattr(overlaps, "MOST_PAIRS", 500)
    monkeypatch.setattr(overlaps, "_STRIP", 8)
    monkeypatch.setattr(crowded, "_clusters", lambda *each: pieces.append(clusters(*each)) or pieces[-1])
    parted = score(rcnn, coco, detections).json
    assert len(set(pieces[0])) > 20
    assert parted == whole


def test_with_many_classes_only_the_confusions_that_occur_are_listed(rcnn):
    coco = small_coco([BOXES], names=[f"c{label}" for label in range(500)])
    first, _ = coco["annotations"]  # of the second and third class
    confusion = score(rcnn, coco, [first | {"category_id": 400, "score": 1}]).json["bbox"]["confusion"]
    assert (confusion["cells"], "matrix" in confusion) == ([[1, 399, 1], [2, 500, 1]], False)


def test_detections_in_another_splits_namesakes_are_refused(rcnn):
    coco, found = exact_case()
    for image in coco["images"]:
        image["file_name"] = f"val/{image['file_name']}"

    def in_folder(folder):
        return [row | {"file_name": f"{folder}/p{row['image_id']}.png"} for row in found]

    assert score(rcnn, coco, in_folder("/train/me/valid")).json["bbox"]["AP"] == pytest.approx(1)
    assert "does not list" in score(rcnn, coco, in_folder("data/images/train"), status=2).err


def test_detections_on_a_files_later_pages_are_not_scored(rcnn):
    coco, found = exact_case()
    found = [row | {"file_name": f"p{row['image_id']}.png", "name": "cat", "frame": 0} for row in found]
    later = [row | {"frame": 1, "bbox": [60, 50, 20, 20], "score": 0.99} for row in found]
    assert score(rcnn, coco, found + later).json["bbox"]["AP"] == pytest.approx(1)


def test_masks_in_fractions_are_refused(rcnn):
    coco, found = exact_case()
    found = [row | {"segmentation": (np.array(row["segmentation"]) / 100).tolist()} for row in found]
    assert "in fractions" in score(rcnn, coco, found, status=2).err


@pytest.mark.parametrize("empty", [{}, {"size": [0, 0], "counts": ""}])
def test_a_mask_with_nothing_in_it_misses_its_object_only(empty, rcnn):
    coco, (first, second) = exact_case()
    figures = score(rcnn, coco, [first, second | {"segmentation": empty, "score": 0.5}]).json
    assert figures["segm"]["AP"] == pytest.approx(51 / 101)  # full precision up to a recall of a half


def test_predicts_own_file_is_scored_by_its_names_whatever_the_ids(rcnn, demo_run, shapes):
    """It covers the training images too, and counts images and classes its own way."""
    coco = json.loads((shapes / "val.json").read_text())
    for rows, field, count in (
        ("images", "id", 6),
        ("annotations", "image_id", 6),
        ("categories", "id", 3),
        ("annotations", "category_id", 3),
    ):
        for row in coco[rows]:
            row[field] = count + 1 - row[field]
    Path("reversed.json").write_text(json.dumps(coco))
    rcnn("predict", demo_run, shapes / "images", "--threshold", 0.05, "--no-pictures", "-o", "found")
    ran = rcnn("eval", "--detections", "found/detections.json", "--data", "reversed.json", "--json")
    assert ran.json["bbox"]["AP"] == pytest.approx(
        rcnn("eval", demo_run, "--data", shapes, "--json").json["bbox"]["AP"]
    )
    assert "24 images that" in ran.err


@pytest.mark.parametrize(
    ("paths", "said"),
    [(["train/p1.png", "val/p1.png"], "2 images with no single namesake"), (["other.png"], "1 image that")],
)
def test_predicts_file_is_refused_if_its_names_fit_no_image_or_fit_one_twice(paths, said, rcnn):
    row = {"image_id": 1, "category_id": 1, "name": "cat", "bbox": [0, 0, 9, 9], "score": 1}
    Path("found.json").write_text(json.dumps([row | {"file_name": path} for path in paths]))
    Path("truth.json").write_text(json.dumps(small_coco([[[0, 0, 20, 9]]])))
    assert said in rcnn("eval", "--detections", "found.json", "--data", "truth.json", status=2).err
