import contextlib
import io
import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.results import score
from tests.support import SHARED, needs_shared, small_coco


@needs_shared
@pytest.mark.parametrize(("has_boxes", "options"), [(True, []), (False, []), (True, ["--official"])])
def test_real_people_get_pycocotools_figures(has_boxes, options, rcnn):
    coco, rng = json.loads((SHARED / "data/coco-sample/val_keypoints.json").read_text()), np.random.default_rng(0)
    found = []
    for row in coco["annotations"] * 2:
        x, y, width, height = row["bbox"]
        points = np.reshape(row["keypoints"], (17, 3)).astype(float)
        points[points[:, 2] == 0, :2] = x + width / 2, y + height / 2
        points[:, :2] += rng.normal(0, rng.uniform(0, 0.12) * row["area"] ** 0.5, (17, 2))
        each = {
            "image_id": row["image_id"],
            "category_id": 1,
            "keypoints": points.ravel().tolist(),
            "score": rng.random(),
        }
        found.append(each | ({"bbox": row["bbox"]} if has_boxes else {}))
    ours = score(rcnn, coco | {"info": {}}, found, *options).json["keypoints"]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO("truth.json")
        theirs = COCOeval(truth, truth.loadRes("found.json"), "keypoints")
        theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    names = ["AP", "AP50", "AP75", "APm", "APl", "AR100", "ARm", "ARl"]
    assert [ours[name] for name in names] == pytest.approx(theirs.stats[[0, 1, 2, 3, 4, 5, 8, 9]], abs=1e-9)


@pytest.mark.parametrize(("settings", "expected"), [([], 0.5), (["KRCNN.OKS_SIGMAS=0.2"], 1.0)])
def test_a_point_off_by_a_tenth_of_its_object_by_hand(settings, expected, rcnn):
    """OKS is exp(-0.105 ** 2 / (8 * sigma ** 2)): 0.736, which passes five of the ten thresholds, or 0.966."""
    coco = small_coco([[[0, 0, 100, 100], [100, 0, 100, 100]]], (200, 100), names=["pin"])
    labelled, unlabelled = coco["annotations"]
    labelled["keypoints"], unlabelled["keypoints"] = [50, 50, 2], [0, 0, 0]
    figures = score(rcnn, coco, [labelled | {"keypoints": [60.5, 50, 1], "score": 1}], *settings).json["keypoints"]
    assert (figures["AP"], figures["per_class"]["pin"]["recall"]) == (pytest.approx(expected), 1)


def test_a_class_or_a_file_with_no_keypoints_still_has_its_boxes_scored(rcnn):
    coco = small_coco([[[0, 0, 40, 40], [50, 0, 40, 40]]])
    found = [row | {"score": 1} for row in coco["annotations"]]
    found[0]["keypoints"] = [20, 20, 1]
    assert "keypoints" not in score(rcnn, coco, found).json
    coco["annotations"][0]["keypoints"] = [20, 20, 2]
    assert [score(rcnn, coco, found).json[task]["AP"] for task in ("bbox", "keypoints")] == pytest.approx([1, 1])
