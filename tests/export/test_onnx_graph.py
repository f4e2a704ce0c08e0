"""The ONNX export against our own detections."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from rcnn_cli import load
from rcnn_cli.data.loading.examples import unlabelled_example
from rcnn_cli.export.onnx import write
from rcnn_cli.inference.onnx_runner import InputShape
from rcnn_cli.messages import RunError
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.ops.roi_align import roi_align, roi_windows
from rcnn_cli.structures import ImageDetections
from tests.support import ROOT, batch_of, demo_config
from tests.torchvision_models import photograph
from tests.untrained import untrained

runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
check, kernels, preprocess = (
    pytest.importorskip(f"rcnn_cli.export.onnx.{name}") for name in ("check", "kernels", "preprocess")
)


def box_error(found, outputs):
    boxes, scores, labels, *further = outputs
    extras = dict(zip(found._found.extras, further))
    return check.errors(found._found, ImageDetections(boxes, scores, labels, 0, extras))[0]


@pytest.mark.parametrize(
    ("kind", "conventions"),
    [
        ("mask", "detectron"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("retinanet", "torchvision"),
                ("faster", "detectron2"),
                ("keypoint", "detectron2"),
                ("mask_c4", "detectron"),
                ("rpn", "torchvision"),
            ]
        ),
    ],
)
def test_onnx_agrees_on_other_sizes_and_on_nothing(kind, conventions, rcnn):
    # P6 has a size that is rounded up. The time to trace grows with the number of levels.
    levels = {"FPN.RPN_MIN_LEVEL": 4, "FPN.RPN_MAX_LEVEL": 6, "FPN.ROI_MIN_LEVEL": 4, "FPN.ROI_MAX_LEVEL": 5}
    coarse = levels | {"FPN.ROI_CANONICAL_SCALE": 24} if kind == "mask" else {}
    model = untrained(
        kind,
        coarse,
        {"MODEL.CONVENTIONS": conventions, "TEST.SCORE_THRESH": 0.6, "RETINANET.INFERENCE_TH": 0.02},
        threshold=0.65,
    )
    summary = rcnn("export", model, "--format", "onnx", "-o", "model.onnx", "--json").json
    assert str(ROOT).encode() not in Path("model.onnx").read_bytes()
    session, ours = runtime.InferenceSession("model.onnx"), load(model, "cpu")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"])[1] == (
        "object" if kind == "rpn" else "猫"
    )
    assert json.loads(session.get_modelmeta().custom_metadata_map["threshold"]) == ours.threshold == 0.65
    photograph(90, 70).save("photo.jpg")
    exec(summary["python"], scope := {})
    assert_allclose(scope["scores"][:5], ours.predict("photo.jpg", 0.65)[0].scores[:5], atol=5e-3)
    assert (scope["scores"] >= 0.65).all()
    for picture in (
        photograph(128, 128),
        photograph(57, 301),
        photograph(1001, 750),
        photograph(900, 40),
        photograph(3, 2),
    ):
        (found,), (boxes, scores, labels, *masks) = (
            ours.predict(picture),
            session.run(None, {"image": np.asarray(picture)}),
        )
        assert abs(len(boxes) - len(found)) <= len(found) // 20
        if len(found):
            assert box_error(found, [boxes, scores, labels, *masks]) < 0.5
    graph = onnx.load("model.onnx")
    for constant in [constant for constant in graph.graph.initializer if constant.name.endswith("score_threshold")]:
        constant.raw_data = np.float32(1).tobytes()
        outputs = runtime.InferenceSession(graph.SerializeToString()).run(
            None, {"image": np.asarray(photograph(90, 70))}
        )
        assert [output.shape[:2] for output in outputs[:3]] == [(0, 4), (0,), (0,)]


@pytest.mark.slow
@pytest.mark.parametrize("shares_head", [False, True])
def test_onnx_agrees_on_a_cascade(shares_head, rcnn):
    """Separate heads have a box for each class here, and the shared one has one for all."""
    cascade = {"FAST_RCNN.CASCADE_IOUS": (0.6, 0.7), "FAST_RCNN.CASCADE_SHARES_HEAD": shares_head}
    model = untrained("faster", cascade, {"MODEL.CLS_AGNOSTIC_BBOX_REG": shares_head})
    rcnn("export", model, "--format", "onnx", "-o", "model.onnx")
    session, ours = runtime.InferenceSession("model.onnx"), load(model, "cpu")
    for picture in (photograph(128, 128), photograph(57, 301)):
        (found,), outputs = ours.predict(picture, 0), session.run(None, {"image": np.asarray(picture)})
        assert len(outputs[0]) == len(found) > 10
        assert box_error(found, outputs) < 0.05


@pytest.mark.parametrize("conventions", ["detectron", "detectron2", "torchvision"])
def test_the_onnx_graph_feeds_the_network_as_we_do(conventions):
    config = demo_config({"MODEL.CONVENTIONS": conventions, "PIXEL_ORDER": "BGR", "PIXEL_STDS": (1, 1, 1)})
    session = runtime.InferenceSession(preprocess.preprocessing_graph(config, 10).SerializeToString())
    for size in ((128, 128), (57, 301), (1001, 750), (900, 40), (3, 2), (100, 77), (127, 131)):
        batch = batch_of(config, [unlabelled_example(photograph(*size), config)])
        pixels, *geometry = session.run(None, {"image": np.asarray(photograph(*size))})
        assert_allclose(geometry, np.array(batch[1:4]), rtol=1e-6)
        assert np.abs(pixels - batch.pixels.numpy()).mean() < 0.005  # a rare pixel rounds the other way
    pictures = [photograph(301, 257), photograph(301, 257).rotate(180)]
    fixed = preprocess.preprocessing_graph(config, 10, InputShape(2, (301, 257))).SerializeToString()
    pixels, *geometry = runtime.InferenceSession(fixed).run(None, {"image": np.stack(pictures)})
    batch = batch_of(config, [unlabelled_example(picture, config) for picture in pictures])
    assert_allclose(geometry, np.array(batch[1:4]), rtol=1e-6)
    assert np.abs(pixels - batch.pixels.numpy()).mean() < 0.005


@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize("conventions", ["detectron", "detectron2", "torchvision"])
def test_pooling_from_an_atlas_is_roi_align_even_at_the_edges(conventions, samples):
    conventions = demo_config({"MODEL.CONVENTIONS": conventions}).conventions
    pyramid, levels = Pyramid([torch.randn(2, 5, 64 // s, 96 // s) for s in (8, 16, 32)]), torch.randint(3, (2, 200))
    corners = (torch.rand(2, 200, 2, 2) * 1.6 - 0.3).clamp(0, 1).sort(2).values * torch.tensor([94, 62])
    windows = roi_windows(corners.flatten(2) + torch.tensor([0, 0, 2, 2]), 8 * 2.0**levels, conventions)
    arguments = (pyramid, windows, levels, 7, samples)
    assert_allclose(kernels.onnx_kernels(conventions).roi_align(*arguments), roi_align(*arguments), atol=1e-4)


def test_the_exports_own_check_can_fail():
    boxes, scores, labels = np.arange(20.0).reshape(5, 4), np.linspace(1, 0.5, 5), np.ones(5, int)
    with pytest.raises(RunError, match="only 0 of our 5"):
        check.errors(*(ImageDetections(boxes + shift, scores, labels, 1, {}) for shift in (0, 1)))


def test_what_a_file_cannot_hold_is_refused_beforehand(rcnn, monkeypatch):
    assert "test-time augmentation" in rcnn("export", untrained(), "TEST.BBOX_AUG.ENABLED=True", status=2).err
    assert "Give --data" in rcnn("export", untrained(), "--precision", "int8", status=2).err
    monkeypatch.setattr(write, "_MOST_BYTES", 1000)
    assert "at most 2 GB" in rcnn("export", untrained(), status=2).err
    assert "needs the width and height" in rcnn("export", untrained(), "--batch", 2, status=2).err
    assert "such as 1280x720" in rcnn("export", untrained(), "--size", "0x5", status=2).err
    assert "its --size is 64x64" in rcnn("export", untrained(), "--size", "90x70", "TILE=64", status=2).err
    assert "which is the limit" in rcnn("export", untrained(), "--size", "90000x70000", status=2).err
    assert "not for torchvision" in rcnn("export", untrained(), "--precision", "int8", "-o", "a.pth", status=2).err
