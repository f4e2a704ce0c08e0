"""Each model learns."""

import json
from pathlib import Path

import pytest

from tests.support import FAMILY, SHARED, log_of, needs_shared, words

SMALL = {
    "TRAIN.SCALES": 240,
    "TRAIN.MAX_SIZE": 320,
    "TEST.SCALE": 240,
    "TEST.MAX_SIZE": 320,
    "SOLVER.MAX_ITER": 300,
    "TEST.EVAL_PERIOD": 0,
}


def test_the_demo_reaches_an_ap50_of_80_and_leaves_its_files(demo_run, rcnn):
    metrics = json.loads((demo_run / "metrics.json").read_text())
    assert metrics["bbox"]["AP50"] >= 0.8
    assert {"config.yaml", "model_best.safetensors", "model_final.safetensors", "report.html"} <= {
        path.name for path in demo_run.iterdir()
    }
    assert log_of(demo_run)[0].keys() >= {
        "iteration",
        "loss",
        "loss_cls",
        "loss_bbox",
        "loss_rpn_cls",
        "loss_rpn_bbox",
        "lr",
    }
    again = rcnn("eval", demo_run, "--json", "--plain", "-o", "again").json
    assert again["bbox"]["AP"] == pytest.approx(metrics["bbox"]["AP"], abs=0.01)
    from_file = rcnn(
        "eval", "--detections", "again/detections.json", "--data", "shapes_val", "--official", "--json"
    ).json
    assert from_file["bbox"]["AP"] == pytest.approx(again["bbox"]["AP"], abs=1e-9)


def train(rcnn, kind, *arguments):
    """The demo as a model of that kind. One on stored proposals gets them from an RPN."""
    if kind.startswith("fast_") or kind == "fast":
        train(rcnn, "rpn", *arguments)
        config = rcnn("config", "--cfg", "rpn/config.yaml", "--json").json
        for role in ("TRAIN", "TEST"):
            rcnn("eval", "rpn", "--data", config[f"{role}.DATASETS"][0], "-o", role)
            arguments += (f"{role}.PROPOSAL_FILES={role}/proposals.npz",)
    return rcnn("train", "--cfg", "demo", "-o", kind, "--json", *arguments, *words(FAMILY[kind])).json["metrics"]


@pytest.mark.parametrize("kind", FAMILY)
def test_each_kind_trains_evaluates_inspects_and_dumps(kind, rcnn, shapes):
    metrics = train(rcnn, kind, "--data", shapes, "SOLVER.MAX_ITER=2", "TEST.EVAL_COUNT=0", "TEST.DETECTIONS_PER_IM=10")
    tasks = {"proposals"} if "rpn" in kind else {"bbox", "segm"} if "mask" in kind else {"bbox"}
    assert metrics.keys() & {"bbox", "segm", "proposals"} == tasks
    scored = rcnn("eval", kind, "--json").json
    assert [scored[task]["AR100"] for task in tasks] == [metrics[task]["AR100"] for task in tasks]
    assert rcnn("inspect-anchors", "--cfg", f"{kind}/config.yaml", "--json").json["coverage"]["boxes"] > 24
    dumped = rcnn("dump-blobs", "--weights", kind, "--iteration", 1, "--json").json
    assert ("rois" in dumped["blobs"], "masks_int32" in dumped["blobs"]) == (
        kind[:3] not in ("rpn", "ret"),
        "mask" in kind,
    )
    assert all(Path(picture).stat().st_size > 1000 for picture in dumped["pictures"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILY)
def test_each_kind_learns_the_demos_shapes(kind, rcnn):
    metrics = train(rcnn, kind, "SOLVER.MAX_ITER=400", "TEST.EVAL_COUNT=0", "TRAIN.BATCH_SIZE_PER_IM=32")
    scores = {
        task: metrics[task].get("AP50", metrics[task]["AR100"])
        for task in ("bbox", "segm", "proposals")
        if task in metrics
    }
    print(kind, scores)
    assert min(scores.values()) > 0.5


@needs_shared
@pytest.mark.slow
def test_blood_cells_after_600_images(rcnn):
    result = rcnn("train", "--cfg", "finetune_small", "--data", SHARED / "data" / "bccd", "--json", *words(SMALL)).json
    assert result["metrics"]["bbox"]["AP"] >= 0.51
