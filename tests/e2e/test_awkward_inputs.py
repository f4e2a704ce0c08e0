"""Each of the reference data sets with one kind of dirt, and the exports of real labelling tools."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rcnn_cli.config.merge import build
from rcnn_cli.config.parse import read_layers
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.images.decode import read_image
from rcnn_cli.data.sources.locate import data_settings
from rcnn_cli.data.splits.assign import read_data
from tests.support import SHARED, needs_shared, slow_but

pytestmark = needs_shared
INPUTS, EXPORTS = SHARED / "inputs", SHARED / "data" / "exports"
CASES = json.loads((INPUTS / "cases.json").read_text("utf-8")) if SHARED.exists() else {}


def files(name):
    return INPUTS / name / "annotations.json", INPUTS / name / CASES[name].get("val", "annotations.json")


def loaded(name, exif=None):
    return read_data(build(*read_layers("demo"), data_settings(*files(name), exif=exif)), Findings()).train


@pytest.mark.parametrize("name", slow_but(list(CASES)[::3], CASES))
def test_training_has_the_stated_outcome(name, rcnn):
    case, (train, val) = CASES[name], files(name)
    arguments = ["--cfg", "demo", "--data", train, "--val", val, "SOLVER.MAX_ITER=1", "DATA_LOADER.NUM_THREADS=0"]
    ran = rcnn("train", *arguments, status=2 if case["outcome"] == "refused" else 0)
    said = (ran.out + ran.err).replace(str(INPUTS / name), "").lower()
    assert [word for word in case["must_name"] if word.lower() not in said] == []
    if case["outcome"] != "refused":
        summary = rcnn("check", *arguments, "--json").json["train"]
        assert [summary[key] for key in ("images", "boxes", "classes")] == [
            case[key] for key in ("images", "boxes", "classes")
        ]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "pixel_tolerance" in case])
def test_the_same_pictures_and_boxes_are_loaded(name, rcnn, tmp_path):
    ours, clean = loaded(name, CASES[name].get("same_with_exif")), loaded("clean")
    assert ours.objects.labels.tolist() == clean.objects.labels.tolist()
    assert_allclose(
        *(each.images.corners(each.objects.boxes_xywh, each.objects.images) for each in (ours, clean)), atol=0.01
    )
    for path, upright, reference in zip(ours.images.paths, ours.images.upright, clean.images.paths, strict=True):
        pixels, expected = (
            np.asarray(picture.image, float) for picture in (read_image(path, upright), read_image(reference))
        )
        assert np.abs(pixels - expected).mean() <= CASES[name]["pixel_tolerance"]
    val = files(name)[1]
    perfect = [row | {"score": 1} for row in json.loads(val.read_bytes())["annotations"]]
    (tmp_path / "found.json").write_text(json.dumps(perfect))
    assert rcnn("eval", "--detections", "found.json", "--data", val, "--json").json["bbox"]["AP"] == pytest.approx(1)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case["outcome"] == "repaired"])
def test_repairs_are_the_stated_ones(name):
    objects, case = loaded(name).objects, CASES[name]
    boxes = dict(zip(objects.ids.tolist(), objects.boxes_xywh.tolist()))
    assert not boxes.keys() & set(map(str, case["dropped_annotations"]))
    assert {id: boxes[id] for id in case["clipped"]} == case["clipped"]


def test_clean_data_gets_no_warning(rcnn):
    findings = rcnn("check", "--data", INPUTS / "clean", "--json").json["findings"]
    assert [finding["level"] for finding in findings] == ["note"]  # that a tenth is held out


@pytest.mark.parametrize(
    ("name", "boxes", "cause"),
    [
        ("cvat-boxes", 273, "94 images missing"),
        ("cvat-small", 19, "1 image missing"),
        ("fiftyone", 130, None),
        ("label-studio", 427, "130 images missing"),
        ("labelme2coco", 165, "13 images missing"),
        ("makesense", 0, "7 annotations with no `category_id`"),
        ("roboflow", 386, "53 images missing"),
        ("via", 18, None),
    ],
)
def test_real_exports_are_read_or_refused_for_their_true_cause(name, boxes, cause, rcnn):
    summary = rcnn("check", "--data", EXPORTS / name, "--json", status=2 if cause else 0).json
    errors = [finding["message"] for finding in summary["findings"] if finding["level"] == "error"]
    assert [cause in error for error in errors] == ([True] if cause else [])
    if not cause:
        assert sum(summary[split][kind] for split in ("train", "val") for kind in ("boxes", "crowd")) == boxes
    elif boxes:
        assert rcnn("inspect-anchors", "--data", EXPORTS / name, "--json").json["coverage"]["boxes"] == boxes
