"""Annotations as labelling tools write them."""

import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as rle_ops

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.checks.masks import check_masks
from rcnn_cli.data.formats.coco import read_coco
from rcnn_cli.data.segmentation import Rle, as_rle, parse_mask, small_mask
from tests.scenes import check, save
from tests.support import small_coco, write_coco

BOX = [10, 20, 30, 40]
POINTS = [[10, 20], [40, 20], [40, 60], [10, 60]]
FLAT = [number for point in POINTS for number in point]
PIXELS = np.zeros((80, 100), np.uint8, "F")
PIXELS[20:60, 10:40] = 1
RUNS = {"size": [80, 100], "counts": [820, *[40, 40] * 29, 40, 4820]}
PACKED = {"size": [80, 100], "counts": rle_ops.encode(PIXELS)["counts"].decode()}
SPELLINGS = [
    [FLAT],
    FLAT,
    POINTS,
    [POINTS],
    [[[point] for point in POINTS]],  # OpenCV's contours
    [{"x": x, "y": y} for x, y in POINTS],
    [[str(number) for number in FLAT]],
    json.dumps([FLAT]),
    RUNS,
    PACKED,
    [PACKED],
    PACKED | {"counts": repr(PACKED["counts"].encode())},
    RUNS | {"counts": " ".join(map(str, RUNS["counts"]))},
    RUNS | {"size": [80.0, 100.0]},
]


def annotated(*changes, categories=()):
    coco, findings = small_coco([[BOX] * len(changes)], names=["cat"]), Findings()
    coco["annotations"] = [row | change for row, change in zip(coco["annotations"], changes)]
    coco["categories"] += categories
    return read_coco(save("a.json", coco), findings, with_masks=True)


@pytest.mark.parametrize("mask", SPELLINGS)
def test_each_spelling_gives_the_same_mask_and_its_missing_box(mask):
    dataset = check_masks(
        annotated(*({"segmentation": mask, "bbox": box} for box in (None, [], "", [0] * 4))), Findings()
    )
    assert dataset.objects.boxes_xywh.tolist() == [BOX] * 4
    assert dataset.objects.areas.tolist() == [1200] * 4
    assert (rle_ops.decode(as_rle(parse_mask(dataset.objects.masks.row(0)), 100, 80)) == PIXELS).all()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 10**20) | st.floats() | st.text("01b' ,[]", max_size=5),
    lambda inner: (
        st.lists(inner, max_size=7) | st.dictionaries(st.sampled_from(["size", "counts", "x", "y", "rotation"]), inner)
    ),
)


@given(JSON, JSON, JSON)
def test_a_malformed_field_costs_at_most_its_own_annotation(box, mask, attributes):
    dataset = annotated({"bbox": box, "segmentation": mask, "attributes": attributes}, {"segmentation": [FLAT]})
    objects = check_masks(dataset, Findings()).objects
    assert (objects.boxes_xywh[1].tolist(), objects.masks.lengths[1] > 0) == (BOX, True)


def test_only_cvats_brush_masks_lose_their_iscrowd():
    brushed = {"iscrowd": 1, "segmentation": RUNS, "attributes": {"occluded": False}}
    others = [{"attributes": {}}, {"segmentation": [FLAT]}, {"attributes": {"occluded": False, "is_crowd": True}}]
    dataset = annotated(brushed, *(brushed | other for other in others))
    assert dataset.objects.is_crowd.tolist() == [False, True, True, True]


@given(st.floats(-360, 360))
def test_a_turned_box_becomes_the_extent_of_its_corners_unless_it_has_a_mask(degrees):
    turned = {"attributes": {"rotation": degrees}}
    corners = [(complex(*point) - (25 + 40j)) * np.exp(1j * math.radians(degrees)) + (25 + 40j) for point in POINTS]
    xs, ys = np.real(corners), np.imag(corners)
    expected = [[xs.min(), ys.min(), np.ptp(xs), np.ptp(ys)], BOX]
    np.testing.assert_allclose(
        annotated(turned, turned | {"segmentation": RUNS}).objects.boxes_xywh, expected, atol=1e-5
    )


def test_masks_off_their_boxes_are_reported_and_a_visible_part_is_not():
    masks = [FLAT, [12, 22, 20, 22, 12, 30], [x + 28 for x in FLAT], [x / 100 for x in FLAT]]
    findings = Findings()
    dataset = check_masks(annotated(*({"segmentation": [mask]} for mask in masks)), findings)
    said = " ".join(finding.message for finding in findings.found)
    assert "lies off its `bbox` (3)" in said
    assert "in fractions of the picture, beside a `bbox` in pixels (4)" in said
    assert (dataset.objects.masks.lengths > 0).tolist() == [True, True, True, False]


@pytest.mark.parametrize("name", ["_background_", "__background__", "Background"])
def test_the_background_is_a_class_only_if_it_is_annotated(name):
    listed = [{"id": 0, "name": name}]
    assert annotated({}, categories=listed).classes == ("cat",)
    assert annotated({"category_id": 0}, categories=listed).classes == (name, "cat")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "not valid JSON"),
        ('{"images": [', "line 1 column 13"),
        ("[]", "not a COCO annotation file"),
        ('{"images": [{"id": []}]}', "$.images[0].id"),
        ('{"info":' + "[" * 100_000, "nested too deeply"),
        ('{"images": []}', "lists no images"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_json_is_named_with_its_fault(text, said, rcnn):
    Path("bad.json").write_text(text)
    error = rcnn("train", "--cfg", "demo", "--data", "bad.json", status=2).err
    assert "bad.json" in error
    assert said in error


def test_polygons_and_both_kinds_of_run_lengths_give_one_mask():
    polygon = [[10.0, 20, 190, 20, 10, 140]]
    rle = rle_ops.frPyObjects(polygon, 150, 200)[0]
    pixels = rle_ops.decode(rle).ravel("F")
    runs = np.diff([0, *np.flatnonzero(np.diff(pixels)) + 1, len(pixels)]).tolist()
    triangle = np.add.outer(np.arange(112), np.arange(112)) < 111
    for given_mask in (polygon, Rle((150, 200), rle["counts"].decode()), Rle((150, 200), runs)):
        mask, extent = small_mask(given_mask)
        np.testing.assert_allclose(extent, [10, 20, 190, 140], atol=1)
        assert ((mask > 127) != triangle).mean() < 0.02


def test_blanks_count_as_absent_and_an_image_that_lost_its_boxes_is_not_background(rcnn):
    coco = small_coco([[[10, 10, 30, 20]]] * 3)
    for row, blanks in zip(coco["annotations"], [{"bbox": None}, {"iscrowd": float("nan"), "area": ""}, {"area": -1}]):
        row |= blanks
    data = write_coco(Path(os.fsdecode(b"donn\xe9es")), coco)
    data.write_text(data.read_text().replace('"width": 100', '"width": "n/a"'))
    summary, said = check(rcnn, "--data", data, "--val", data)
    assert [summary["train"][key] for key in ("images", "boxes", "crowd")] == [2, 2, 0]
    assert "left with no usable box (p1.png)" in said
    Path("found.json").write_text(json.dumps([row | {"score": 1} for row in coco["annotations"][1:]]))
    assert rcnn("eval", "--detections", "found.json", "--data", data, "--json").json["bbox"]["APs"] == pytest.approx(1)
