"""Each model learns."""

import json
import os
from pathlib import Path

import pytest

from tests.support import FAMILY, GOLDEN, MASKS, SHARED, log_of, needs_shared, slow_but, words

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


@pytest.mark.parametrize(
    "kind", slow_but(["mask", "fast", "keypoint", "retinanet"], FAMILY)
)  # `fast` trains an RPN too
def test_each_kind_trains_evaluates_inspects_and_dumps(kind, rcnn, shapes):
    metrics = train(rcnn, kind, "--data", shapes, "SOLVER.MAX_ITER=2", "TEST.EVAL_COUNT=0", "TEST.DETECTIONS_PER_IM=10")
    tasks = {"proposals"} if "rpn" in kind else {"bbox", "segm"} if "mask" in kind else {"bbox"}
    tasks |= {"keypoints"} if kind == "keypoint" else set()
    assert metrics.keys() & {"bbox", "segm", "keypoints", "proposals"} == tasks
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
        for task in ("bbox", "segm", "keypoints", "proposals")
        if task in metrics
    }
    print(kind, scores)
    assert min(scores.values()) > 0.5


@needs_shared
@pytest.mark.slow
def test_blood_cells_after_600_images(rcnn):
    result = rcnn(
        "train", "--cfg", "finetune_resnet_small", "--data", SHARED / "data" / "bccd", "--json", *words(SMALL)
    ).json
    print(result["metrics"]["bbox"]["AP"], result["metrics"]["bbox"]["AP50"])
    assert result["metrics"]["bbox"]["AP"] >= 0.53


@needs_shared
@pytest.mark.slow
def test_retinanet_learns_blood_cells(rcnn):
    pyramid = {
        "FPN.RPN_MIN_LEVEL": 3,
        "FPN.RPN_MAX_LEVEL": 7,
        "FPN.EXTRA_CONV_LEVELS": True,
    }
    kind = {"MODEL.FASTER_RCNN": False, "RETINANET.RETINANET_ON": True, "SOLVER.MAX_ITER": 300} | pyramid
    result = rcnn(
        "train", "--cfg", "finetune_resnet_small", "--data", SHARED / "data" / "bccd", "--json", *words(SMALL | kind)
    )
    print(result.json["metrics"]["bbox"]["AP"], result.json["metrics"]["bbox"]["AP50"])
    assert result.json["metrics"]["bbox"]["AP50"] > 0.5


@needs_shared
@pytest.mark.slow
def test_mask_rcnn_overfits_a_few_photographs(rcnn):
    folder = SHARED / "data" / "coco-sample"
    coco = json.loads((folder / "train.json").read_text())
    large = {row["image_id"] for row in coco["annotations"]} - {
        row["image_id"] for row in coco["annotations"] if row["area"] < 3000
    }
    coco["images"] = [image for image in coco["images"] if image["id"] in large][:4]
    coco["annotations"] = [
        row for row in coco["annotations"] if row["image_id"] in [image["id"] for image in coco["images"]]
    ]
    Path("few.json").write_text(json.dumps(coco))
    data = ["--data", "few.json", "--val", "few.json", "--images", folder / "images"]
    head = MASKS | {"MRCNN.DIM_REDUCED": 128, "MRCNN.ROI_XFORM_RESOLUTION": 14, "MRCNN.RESOLUTION": 28}
    short = {"SOLVER.MAX_ITER": 150, "SOLVER.BASE_LR": 5e-4, "TRAIN.USE_FLIPPED": False}
    metrics = rcnn("train", "--cfg", "finetune_resnet_small", *data, "--json", *words(SMALL | head | short)).json[
        "metrics"
    ]
    print({task: (metrics[task]["AP"], metrics[task]["AP50"]) for task in ("bbox", "segm")})
    assert min(metrics["bbox"]["AP50"], metrics["segm"]["AP50"]) > 0.7


@needs_shared
@pytest.mark.slow
def test_detectrons_own_config_runs_with_overrides_for_weights_size_and_schedule(rcnn):
    config, data = (
        GOLDEN / "configs" / "12_2017_baselines" / "e2e_faster_rcnn_R-50-FPN_1x.yaml",
        SHARED / "data" / "coco-sample",
    )
    overrides = SMALL | {"TRAIN.WEIGHTS": "hf://timm/resnet50.tv_in1k", "SOLVER.MAX_ITER": 4}
    result = rcnn("train", "--cfg", config, "--data", data, "-o", "run", "--json", *words(overrides)).json
    losses = [line["loss"] for line in log_of(Path("run"))]
    print(losses)
    assert (result["metrics"]["images"], len(result["metrics"]["bbox"]["per_class"])) == (128, 80)
    assert losses[-1] < losses[0]


@needs_shared
@pytest.mark.gpu
@pytest.mark.slow
def test_the_fast_path_scores_as_the_plain_one_on_the_aquarium(rcnn):
    weights = os.environ.get("RCNN_TEST_RESNET18", "hf://timm/resnet18.a1_in1k")  # a file, where there is no network
    arguments = [
        "train",
        "--cfg",
        "finetune_resnet_small",
        "--data",
        SHARED / "data" / "aquarium",
        "--json",
        f"TRAIN.WEIGHTS={weights}",
        "SOLVER.MAX_ITER=600",
        "TEST.EVAL_COUNT=0",
    ]
    fast, plain = rcnn(*arguments).json, rcnn(*arguments, "--plain").json
    print([(each["levers"], each["metrics"]["bbox"]["AP"], each["images_per_second"]) for each in (fast, plain)])
    assert "graphs" in fast["levers"]
    assert fast["metrics"]["bbox"]["AP"] == pytest.approx(plain["metrics"]["bbox"]["AP"], abs=0.03)
