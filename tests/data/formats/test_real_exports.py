"""Folders as people's repositories hold them, against what a separate parser found in them."""

import json
from collections import Counter

import numpy as np
import pytest

from tests.labelled import read_split, splits_of
from tests.support import SHARED, needs_shared

pytestmark = needs_shared
EXPORTS, EXPECTED = SHARED / "data" / "exports-other", SHARED / "data" / "exports-other-expected"
NAMES = sorted(path.name for path in EXPORTS.glob("*/"))


def assert_as_expected(folder, name, is_original=True):
    expected = json.loads((EXPECTED / f"{name}.expected.json").read_text())
    assert set(splits_of(folder)) == set(expected["splits"])
    for split, facts in expected["splits"].items():
        dataset, said = read_split(folder, split)
        images, first = dataset.images, facts["first_image"]
        assert "error" not in said
        assert (list(dataset.classes), len(images)) == (expected["classes"], facts["images"])
        assert Counter(dataset.classes[label - 1] for label in dataset.objects.labels) == facts["boxes_per_class"]
        assert images.sizes[0].tolist() == [first["width"], first["height"]]
        objects = dataset.objects_of(0)
        assert [dataset.classes[label - 1] for label in objects.labels] == [box["class"] for box in first["boxes"]]
        is_traced = folder.name == "yolo" and name == "labelme-shapes"  # a mask lies on whole pixels
        boxes = [box["bbox"] for box in first["boxes"]]
        np.testing.assert_allclose(objects.boxes_xywh, boxes, atol=0.5 if is_traced else 0.011)
        if is_original:
            assert dataset.objects.is_difficult.sum() == facts.get("difficult", 0)
            assert first["file"] is None or images.paths[0] == bytes(folder / first["file"])


@pytest.mark.parametrize("name", NAMES)
def test_an_export_reads_as_expected(name):
    assert_as_expected(EXPORTS / name, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_an_export_passes_the_checks_and_survives_both_conversions(name, rcnn, tmp_path):
    rcnn("check", "--data", EXPORTS / name)
    rcnn("convert", "--data", EXPORTS / name, "--format", "coco", "-o", "coco")
    assert_as_expected(tmp_path / "coco", name, is_original=False)
    rcnn("convert", "--data", "coco", "--format", "yolo", "-o", "yolo")
    assert_as_expected(tmp_path / "yolo", name, is_original=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolo-pose", "yolo-polygons", "yolo-roboflow"])
def test_yolo_comes_back_from_coco_number_for_number(name, rcnn, tmp_path):
    rcnn("convert", "--data", EXPORTS / name, "--format", "coco", "-o", "coco")
    rcnn("convert", "--data", "coco", "--format", "yolo", "-o", "yolo")
    written = {path.name: path for path in tmp_path.glob("yolo/labels/*/*.txt")}
    originals = list((EXPORTS / name).glob("*/labels/*.txt"))
    assert len(written) == len(originals) == 6
    for path in originals:
        ours, theirs = (np.array(each.read_text().split(), float) for each in (written[path.name], path))
        np.testing.assert_allclose(ours, theirs, atol=1e-7)
