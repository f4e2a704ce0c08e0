import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from pycocotools.mask import decode

from rcnn_cli import InputError, load
from rcnn_cli.config.merge import Request
from rcnn_cli.data.images.decode import as_decoded
from rcnn_cli.data.loading.examples import SampleSpec, example_of
from rcnn_cli.export import onnx as onnx_export
from rcnn_cli.inference.runner import ImageDetections
from rcnn_cli.messages import RunError
from rcnn_cli.runtime.device import Runtime
from rcnn_cli.weights.checkpoint import describe, on_host, write_tensors
from rcnn_cli.weights.load_detector import loaded_model
from rcnn_cli.weights.read import read_weights
from rcnn_cli.weights.types import Classes
from tests.support import ROOT, batch_of, demo_config
from tests.torchvision_models import SIZES, assert_same_detections, photograph, their_detections, their_model
from tests.untrained import untrained


def test_a_path_an_image_an_array_and_a_rotated_photograph_give_the_same(demo_run, shapes):
    path = shapes / "images" / "val_001.jpg"
    picture, tags = Image.open(path), Image.Exif()
    tags[0x0112] = 6
    picture.rotate(90, expand=True).save("turned.png", exif=tags)
    detector = load(demo_run, device="cpu")
    first, *others = detector.predict(
        [path, str(path), picture, np.asarray(picture), "turned.png", Image.open("turned.png")], threshold=0.5
    )
    for other in others:
        assert_allclose(other.boxes, first.boxes)
    truth = [row for row in json.loads((shapes / "val.json").read_text())["annotations"] if row["image_id"] == 1]
    assert sorted(first.names) == sorted(detector.classes[row["category_id"] - 1] for row in truth)
    assert first.masks is None
    enlarged = detector.predict(picture.resize((640, 512)), threshold=0.5)[0]
    assert_allclose(np.sort(enlarged.boxes, 0), 4 * np.sort(first.boxes, 0), atol=8)
    with pytest.raises(InputError, match="uint8"):
        detector.predict(np.zeros((3, 9, 9)))


def test_batch_mates_change_nothing_and_the_order_is_kept(demo_run, shapes, monkeypatch):
    pictures = [
        Image.open(path).crop((0, 0, 160 - 50 * (place % 2), 128))
        for place, path in enumerate(sorted(shapes.glob("images/val*")))
    ]
    alone = load(demo_run, "cpu").predict(pictures, 0.3)
    monkeypatch.setattr(Runtime, "pixels_at_once", 50_000)
    for one, other in zip(alone, load(demo_run, "cpu").predict(pictures, 0.3), strict=True):
        assert_allclose(one.boxes, other.boxes, atol=0.01)


def test_predict_names_a_damaged_image_and_does_the_rest(rcnn, demo_run, shapes):
    for name in ("a/x.jpg", "b/x.JPG", "b/.hidden.jpg", "b/<b>..\x1b[31m.jpg"):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(shapes / "images" / "val_002.jpg", Path("photos", name))
    Path("photos/broken.png").write_text("not a picture")
    for _ in range(2):  # the second run must not take the first one's pictures for input
        ran = rcnn("predict", demo_run, "photos", "-o", "photos/found", "--threshold", 0.7, "--json")
    assert ("photos/broken.png" in ran.err, ran.json["images"]) == (True, 3)
    rows = json.loads(Path("photos/found/detections.json").read_text())
    assert len({row["file_name"] for row in rows}) == len(list(Path("photos/found/pictures").glob("*.jpg"))) == 3
    assert all(
        row["score"] >= 0.7 and row["name"] == ["disc", "square", "triangle"][row["category_id"] - 1] for row in rows
    )
    assert (
        min(
            row["score"]
            for row in json.loads(
                Path(rcnn("predict", demo_run, "photos/a", "--threshold", 0, "--json").json["file"]).read_text()
            )
        )
        < 0.05
    )


def test_predict_writes_over_nobodys_pictures(rcnn, demo_run, shapes):
    shutil.copytree(shapes / "images", "pictures")
    assert "written over" in rcnn("predict", demo_run, "pictures", "-o", ".", status=2).err


def test_predict_gives_and_draws_masks(rcnn, shapes):
    model, path = untrained("mask"), shapes / "images" / "val_002.jpg"
    rcnn("predict", model, path, "-o", "out", "--threshold", 0.2)
    rows, (found,) = json.loads(Path("out/detections.json").read_text("utf-8")), load(model, "cpu").predict(path, 0.2)
    assert found.masks.any()
    assert np.array_equal(decode([row["segmentation"] for row in rows]).transpose(2, 0, 1), found.masks)


@pytest.mark.parametrize("kind", ["faster", "mask", "retinanet", "faster with one box"])
def test_an_exported_state_dict_gives_our_detections_in_torchvision(kind, rcnn):
    state = their_model(kind.split()[0], 18).state_dict()
    state |= {
        name: rows[:8] for name, rows in state.items() if "bbox_pred." in name and "roi" in name and "one" in kind
    }
    torch.save(state, "theirs.pth")
    ours = load("theirs.pth", "cpu", overrides=SIZES)
    model = loaded_model(read_weights("theirs.pth"), Request((), SIZES))
    named = Classes(tuple("abcde"[: len(ours.classes)]), tuple(range(1, len(ours.classes) + 1)))
    write_tensors(Path("ours.safetensors"), on_host(model.state_dict()), describe(model.config, named))
    summary, scope = (
        rcnn("export", "ours.safetensors", "--format", "torchvision", "-o", "out/model.pth", "--json").json,
        {},
    )
    exec(summary["python"], scope)
    (found,) = load("ours.safetensors", "cpu").predict(photograph(150, 200))
    assert_same_detections(
        found.boxes, found.scores, found.labels, their_detections(scope["model"], photograph(150, 200))
    )
    assert summary["labels"]["1"] == "a"


def test_other_conventions_are_refused_for_torchvision(rcnn, demo_run):
    assert "MODEL.CONVENTIONS is 'detectron2'" in rcnn("export", demo_run, "--format", "torchvision", status=2).err


@pytest.mark.parametrize(
    ("kind", "conventions"),
    [
        ("mask", "detectron"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("retinanet", "torchvision"),
                ("faster", "detectron2"),
                ("mask_c4", "detectron"),
                ("rpn", "torchvision"),
            ]
        ),
    ],
)
def test_onnx_agrees_on_other_sizes_and_on_nothing(kind, conventions, rcnn):
    runtime = pytest.importorskip("onnxruntime")
    coarse = {"FPN.RPN_MAX_LEVEL": 6} if kind == "mask" else {}  # a level whose size is rounded up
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
            assert onnx_export._errors(found._found, [boxes, scores, labels, *masks])[0] < 0.5
    graph = pytest.importorskip("onnx").load("model.onnx")
    for constant in [constant for constant in graph.graph.initializer if constant.name.endswith("score_threshold")]:
        constant.raw_data = np.float32(1).tobytes()
        outputs = runtime.InferenceSession(graph.SerializeToString()).run(
            None, {"image": np.asarray(photograph(90, 70))}
        )
        assert [output.shape[:2] for output in outputs[:3]] == [(0, 4), (0,), (0,)]


@pytest.mark.parametrize("conventions", ["detectron", "detectron2", "torchvision"])
def test_the_onnx_graph_feeds_the_network_as_we_do(conventions):
    runtime, graph = pytest.importorskip("onnxruntime"), pytest.importorskip("rcnn_cli.export.onnx_network")
    config = demo_config({"MODEL.CONVENTIONS": conventions, "PIXEL_ORDER": "BGR", "PIXEL_STDS": (1, 1, 1)})
    session = runtime.InferenceSession(graph.preprocessing_graph(config, 10).SerializeToString())
    for size in ((128, 128), (57, 301), (1001, 750), (900, 40), (3, 2), (100, 77), (127, 131)):
        batch = batch_of(config, [example_of(as_decoded(photograph(*size)), SampleSpec(0, 128, 160), config)])
        pixels, *geometry = session.run(None, {"image": np.asarray(photograph(*size))})
        assert_allclose(geometry, np.array(batch[1:4]), rtol=1e-6)
        assert np.abs(pixels - batch.pixels.numpy()).mean() < 0.005  # a rare pixel rounds the other way


def test_the_exports_own_check_can_fail():
    boxes, scores, labels = np.arange(20.0).reshape(5, 4), np.linspace(1, 0.5, 5), np.ones(5, int)
    with pytest.raises(RunError, match="only 0 of our 5"):
        onnx_export._errors(ImageDetections(boxes, scores, labels, np.zeros((5, 0, 0)), 1), [boxes + 1, scores, labels])


def test_a_picture_is_drawn_on_as_it_was_detected_in(demo_run, shapes):
    picture, tags = Image.open(shapes / "images" / "val_001.jpg"), Image.Exif()
    tags[0x0112] = 6
    picture.rotate(90, expand=True).save("turned.png", exif=tags)
    (found,) = load(demo_run, "cpu").predict("turned.png", 0.5)
    drawings = [found.drawn_on(source) for source in (picture, Image.open("turned.png"), "turned.png")]
    assert len({drawing.tobytes() for drawing in drawings}) == 1


def test_an_open_image_that_is_cut_off_is_bad_input(demo_run, shapes):
    Path("cut.jpg").write_bytes((shapes / "images" / "val_001.jpg").read_bytes()[:1500])
    with Image.open("cut.jpg") as image, pytest.raises(InputError, match="truncated"):
        load(demo_run, "cpu").predict(image)
