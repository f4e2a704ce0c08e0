import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as rle_ops
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.dataset import Ragged
from rcnn_cli.data.formats.coco import read_coco
from rcnn_cli.metrics.proposal_recall import proposal_recall
from tests.support import SHARED, Golden, needs_shared, small_coco, write_coco

NAMES = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]


def score(rcnn, coco, detections, *arguments, status=0):
    Path("truth.json").write_text(json.dumps(coco))
    Path("found.json").write_text(json.dumps(detections))
    return rcnn(
        "eval", "--detections", "found.json", "--data", "truth.json", "--json", "-o", "out", *arguments, status=status
    )


def found(image, category, box, score):
    return {"image_id": image, "category_id": category, "bbox": box, "score": score}


def twelve(figures):
    return [-1 if figures[name] is None else figures[name] for name in NAMES]


@needs_shared
@pytest.mark.parametrize("options", [[], ["--official"]])
@pytest.mark.parametrize("name", ["fakebbox100", "coco200-frcnn", "weeds-frcnn"])
def test_real_results_get_pycocotools_figures(name, options, rcnn):
    folder = SHARED / "data" / "coco-annotations"
    expected = json.loads((folder / "expected_stats.json").read_text())[name]
    ran = rcnn(
        "eval", "--detections", folder / name / "results.json", "--data", folder / name / "gt.json", "--json", *options
    )
    assert twelve(ran.json["bbox"]) == pytest.approx(
        [-1 if expected[key] is None else expected[key] for key in NAMES], abs=1e-6
    )


@pytest.mark.parametrize("seed", range(4))
def test_random_boxes_and_masks_get_pycocotools_figures(seed, rcnn):
    rng = np.random.default_rng(seed)
    coco = small_coco(
        [np.hstack([rng.uniform(0, 90, (4, 2)), rng.uniform(5, 110, (4, 2))]) for _ in range(6)], (220, 210)
    )
    detections = []
    for row in coco["annotations"]:
        x, y, w, h = row["bbox"]
        row |= {"area": w * h / 2, "iscrowd": int(rng.random() < 0.15), "segmentation": [[x, y, x + w, y, x, y + h]]}
        for _ in range(rng.integers(3)):
            x, y, w, h = np.array(row["bbox"]) * rng.uniform(0.9, 1.1, 4)
            rle = rle_ops.frPyObjects([[x, y, x + w, y, x, y + h]], 210, 220)[0]
            detection = found(row["image_id"], int(rng.integers(1, 3)), [x, y, w, h], round(rng.random(), 1))
            detections.append(detection | {"segmentation": {"size": rle["size"], "counts": rle["counts"].decode()}})
    if seed % 2:  # as Detectron writes them
        detections = [{key: value for key, value in row.items() if key != "bbox"} for row in detections]
    ours = score(rcnn, coco | {"info": {}}, detections, *["--official"] * (seed > 1)).json
    for task in ("bbox", "segm"):
        with contextlib.redirect_stdout(io.StringIO()):
            truth = COCO("truth.json")
            theirs = COCOeval(truth, truth.loadRes("found.json"), task)
            theirs.evaluate(), theirs.accumulate(), theirs.summarize()
        assert twelve(ours[task]) == pytest.approx(theirs.stats, abs=1e-9)


def test_each_kind_of_mistake_by_hand(rcnn):
    coco = small_coco(
        [[[0, 0, 20, 20], [30, 0, 20, 20], [60, 0, 20, 20], [0, 40, 20, 20], [30, 40, 20, 20], [60, 40, 20, 20]]]
    )
    dog, cat = 2, 1  # the objects alternate, from a dog
    detections = [
        found(1, dog, [0, 0, 20, 20], 0.9),
        found(1, dog, [1, 0, 20, 20], 0.8),  # a duplicate
        found(1, dog, [30, 0, 20, 20], 0.7),  # a cat
        found(1, dog, [60, 0, 20, 20], 0.6),
        found(1, cat, [0, 40, 20, 20], 0.5),
        found(1, dog, [30, 40, 20, 6], 0.2),  # loose
        found(1, cat, [85, 65, 10, 10], 0.1),  # background
    ]
    figures = score(rcnn, coco, detections).json["bbox"]
    assert figures["threshold"] == 0.5  # F1 is 2 * 3 / (5 + 6)
    assert {name: (row["precision"], row["recall"]) for name, row in figures["per_class"].items()} == {
        "cat": (1, 1 / 3),
        "dog": (2 / 4, 2 / 3),
    }
    assert figures["confusion"] == {"classes": ["cat", "dog", None], "matrix": [[1, 1, 1], [0, 2, 1], [0, 1, 0]]}
    counts = {kind: lost["count"] for kind, lost in figures["lost"].items()}
    assert counts == {
        "missed": 1,
        "wrong_class": 1,
        "loose_box": 1,
        "wrong_class_and_box": 0,
        "duplicate": 1,
        "background": 1,
    }
    assert figures["APl"] is None


def test_one_setting_lifts_the_limit_of_100_detections(rcnn):
    boxes = [[8 * (n % 12), 6 * (n // 12), 5, 5] for n in range(150)]
    coco, perfect = small_coco([boxes], names=["cell"]), [found(1, 1, box, 0.9) for box in boxes]
    assert score(rcnn, coco, perfect).json["bbox"]["AR100"] == pytest.approx(100 / 150)
    for options in ([], ["--official"]):
        assert score(rcnn, coco, perfect, "TEST.DETECTIONS_PER_IM=200", *options).json["bbox"]["AP"] == pytest.approx(1)


def test_no_detections_score_0_with_the_highest_score_seen(rcnn, quick):
    assert score(rcnn, small_coco([[[0, 0, 9, 9]]]), []).json["bbox"]["AP"] == 0
    ran = rcnn(*quick, "--json", "TEST.SCORE_THRESH=0.99")
    assert ran.json["metrics"]["bbox"]["AP"] == 0
    assert f"the highest score of any box was {ran.json['metrics']['highest_score']:.3g}" in ran.err


def test_detections_for_another_file_are_refused(rcnn):
    assert (
        "`image_id` value that"
        in score(rcnn, small_coco([[[0, 0, 9, 9]]]), [found(77, 1, [0, 0, 9, 9], 1)], status=2).err
    )


def test_expected_results(rcnn, demo_run):
    rcnn("eval", demo_run, "EXPECTED_RESULTS", "[('shapes_val', 'box', 'AP50', 0.95)]")
    assert (
        "box AP50 on shapes_val should be 0.5"
        in rcnn("eval", demo_run, "EXPECTED_RESULTS", "[('shapes_val', 'box', 'AP50', (0.5, 0.01))]", status=1).err
    )


@needs_shared
def test_proposal_recall_is_detectrons(tmp_path):
    case = Golden("proposal_recall")
    dataset = read_coco(write_coco(tmp_path, json.loads(str(case["coco"]))), Findings())
    lists = [case.boxes(f"proposals_{id}").numpy() for id in dataset.images.own_ids()]
    limits = [int(limit) if limit > 0 else 10**6 for limit in case["limits"]]
    ours = proposal_recall(dataset, Ragged.of(np.concatenate(lists), [len(each) for each in lists]), 1, tuple(limits))
    sizes = ["" if area == "all" else area[0] for area in case["areas"]]
    np.testing.assert_allclose(
        [[ours[f"AR{size}{limit}"] for size in sizes] for limit in limits], case["ar"], atol=1e-9
    )


def test_a_second_test_set_gets_a_folder_and_overwrites_nobodys_files(rcnn, demo_run, shapes):
    arguments = ["eval", demo_run, "-o", "out", "--json", f"TEST.DATASETS=['{shapes}/val.json', '{shapes}/train.json']"]
    theirs = Path("out/2-train/metrics.json")
    theirs.parent.mkdir(parents=True)
    theirs.write_text("mine")
    assert "would overwrite its metrics.json" in rcnn(*arguments, status=2).err
    assert theirs.read_text() == "mine"
    theirs.unlink()
    for _ in range(2):
        assert [figures["images"] for figures in rcnn(*arguments).json["datasets"].values()] == [6, 24]


def test_the_confusion_matrix_has_the_limit_of_each_class_as_ap_does(rcnn):
    coco = small_coco([[[6 * (place % 16), 6 * (place // 16), 5, 5] for place in range(160)]])
    figures = score(rcnn, coco, [row | {"score": 0.9} for row in coco["annotations"]]).json["bbox"]
    assert (figures["AP"], figures["confusion"]["matrix"]) == (1, [[80, 0, 0], [0, 80, 0], [0, 0, 0]])


def test_the_suggested_threshold_never_parts_equal_scores(rcnn):
    """Down to 0.5, F1 is 2 * 2 / (6 + 2). Only by taking one of those five would it be over 0.9's 2 / 3."""
    coco = small_coco([[[0, 0, 10, 10], [20, 0, 10, 10]]], names=("cat",))
    first, second = coco["annotations"]
    false = [first | {"bbox": [20 * place, 50, 10, 10], "score": 0.5} for place in range(4)]
    for tied in ([second | {"score": 0.5}, *false], [*false, second | {"score": 0.5}]):
        assert score(rcnn, coco, [first | {"score": 0.9}, *tied]).json["bbox"]["threshold"] == 0.9
