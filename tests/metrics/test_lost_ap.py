import hotcoco
import pytest

from tests.results import random_case, score
from tests.support import small_coco

THEIRS = ["Miss", "Cls", "Loc", "Both", "Dupe", "Bkg"]


@pytest.mark.parametrize("seed", range(3))
def test_what_each_kind_costs_is_what_hotcoco_finds(seed, rcnn):
    coco, detections = random_case(seed, images=4, objects=15, classes=3)
    for place, row in enumerate(detections):
        row["score"] += place * 1e-6
    ours = score(rcnn, coco, detections).json
    for task in ("bbox", "segm"):
        truth = hotcoco.COCO("truth.json")
        scorer = hotcoco.COCOeval(truth, truth.load_res("found.json"), task)
        scorer.evaluate()
        theirs, lost = scorer.tide_errors(), ours[task]["lost"].values()
        assert [each["count"] for each in lost] == [theirs["counts"][kind] for kind in THEIRS]
        assert [each["AP50"] for each in lost] == pytest.approx([theirs["delta_ap"][kind] for kind in THEIRS])


def test_each_class_bears_its_own_mistakes(rcnn):
    coco = small_coco([[[0, 0, 20, 20], [30, 0, 20, 20], [60, 0, 20, 20], [0, 40, 20, 20]]])
    dog, cat, _, other_cat = coco["annotations"]
    found = [dog | {"score": 0.9}, cat | {"score": 0.8}, other_cat | {"category_id": 2, "score": 0.1}]
    classes = score(rcnn, coco, found).json["bbox"]["per_class"]
    costs = {
        name: {kind: it["AP50"] for kind, it in row["lost"].items() if it["AP50"]} for name, row in classes.items()
    }
    # Half of each class is found, which is 51 of the 101 points of recall.
    assert costs == {"cat": {"wrong_class": pytest.approx(50 / 101)}, "dog": {"missed": pytest.approx(50 / 101)}}
