import runpy
from dataclasses import replace
from pathlib import Path

import hotcoco
import numpy as np
import pytest

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.formats.coco import read_coco
from rcnn_cli.data.formats.coco_results_reader import ResultsFile
from rcnn_cli.metrics import intervals
from rcnn_cli.metrics.summary import score_detections
from tests.results import random_case, score
from tests.scenes import save
from tests.support import ROOT, small_coco


def read(coco, detections):
    dataset = read_coco(save("truth.json", coco), Findings())
    return dataset, ResultsFile(save("found.json", detections)).on(dataset, Findings(), False)


@pytest.mark.parametrize(("halves", "low", "high"), [(0.6, 0.2586, 0.5), (0.4, 0.5, 0.7414)])
def test_the_end_that_the_halves_lean_away_from_moves_out(halves, low, high):
    """They are off by 0.1, which is the square root of 2, less 1, times the whole's own bias."""
    resampled = intervals.Resampled(np.array([[0.5, halves, halves]]), np.array([50]))
    assert resampled.interval(0, 0.5, least_spread=0) == pytest.approx({"low": low, "high": high}, abs=1e-4)


def test_a_half_scores_what_those_images_would_alone(monkeypatch):
    monkeypatch.setattr(intervals, "_AT_ONCE", 20_000)
    coco, detections = random_case(0, images=9, objects=12, classes=3)
    for row in coco["annotations"][::7]:
        row["iscrowd"] = 1
    aps = score_detections(*read(coco, detections), 100, False).analyses["bbox"].resampled.aps
    for draw in (0, 1, 200):
        truth = hotcoco.COCO("truth.json")
        scorer = hotcoco.COCOeval(truth, truth.load_res("found.json"), "bbox")
        scorer.params.img_ids = (np.flatnonzero(intervals.draws_of(9)[:, draw]) + 1).tolist()
        scorer.params.rec_thrs = np.linspace(0.0001, 0.9999, 5000).tolist()
        scorer.evaluate(), scorer.accumulate()
        assert aps[:3, draw] == pytest.approx(scorer.eval["precision"][..., 0, -1].mean((0, 1)), abs=2e-4)


@pytest.mark.parametrize(("freedom", "tabled"), [(4, 2.776), (9, 2.262), (120, 1.980)])
def test_students_t(freedom, tabled):
    assert intervals._students_t(freedom) == pytest.approx(tabled, abs=0.01)


def test_a_perfect_score_on_few_images_is_not_certain_and_on_fewer_has_no_interval(rcnn):
    for count, expected in ((9, {"low": pytest.approx(0.9), "high": 1}), (4, None)):
        coco = small_coco([[[5, 5, 20, 20]]] * count, names=["cat"])
        figures = score(rcnn, coco, [row | {"score": 0.9} for row in coco["annotations"]]).json["bbox"]
        assert figures["interval"] == figures["per_class"]["cat"]["interval"] == expected


@pytest.mark.slow
def test_at_least_19_intervals_in_20_hold_the_truth():
    dataset, results = read(*random_case(1, images=1500, objects=5, classes=3))
    results = replace(results, scores=np.random.default_rng(0).random(len(results)))
    coverage = runpy.run_path(str(Path(ROOT, "experiments", "interval_coverage.py")))["coverage"]
    of_ap, of_difference = coverage(dataset, results, 40, 300)
    assert of_ap > 0.93  # its allowances are for data that is less even than this
    assert 0.92 < of_difference < 0.99
