"""Exported files of fixed shapes and lower precision, through our own commands and in other runtimes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from rcnn_cli import load
from rcnn_cli.inference import onnx_runner
from rcnn_cli.structures import ImageDetections
from tests.manual import blocks
from tests.support import ROOT
from tests.torchvision_models import photograph
from tests.untrained import untrained

runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
check = pytest.importorskip("rcnn_cli.export.onnx.check")

# Those of our graphs' operators that docs/operators.md of onnx-tensorrt marks as supported in TensorRT 11.5.
IN_TENSORRT = {
    *(
        "Abs",
        "Add",
        "And",
        "ArgMax",
        "Cast",
        "Ceil",
        "Clip",
        "Concat",
        "ConstantOfShape",
        "Conv",
        "ConvTranspose",
        "Div",
        "Equal",
        "Erf",
    ),
    *(
        "Exp",
        "Expand",
        "Flatten",
        "Floor",
        "Gather",
        "GatherElements",
        "GatherND",
        "Gemm",
        "Greater",
        "Identity",
        "InstanceNormalization",
    ),
    *("GreaterOrEqual", "IsInf", "IsNaN", "LayerNormalization", "Less", "LessOrEqual", "Log", "MatMul", "Max"),
    *("MaxPool", "Min", "Mod", "Mul", "Neg", "NonMaxSuppression", "Not", "Or", "Pad", "Pow", "Reciprocal"),
    *("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Relu", "Reshape", "Resize", "RoiAlign", "Round"),
    *("ScatterElements", "ScatterND", "Sigmoid", "Sign", "Slice", "Softmax", "Split", "Sqrt", "Squeeze", "Sub"),
    *("TopK", "Transpose", "Unsqueeze", "Where"),
}


@pytest.fixture(scope="module")
def fixed(rcnn, demo_run, tmp_path_factory):
    """What the command says of a file for two of the demo's pictures."""
    path = tmp_path_factory.mktemp("export") / "fixed.onnx"
    return rcnn("export", demo_run, "--size", "160x128", "--batch", 2, "-o", path, "--json").json


def assert_shapes_are_fixed(path):
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    assert {node.op_type for node in graph.node} <= IN_TENSORRT
    assert not [each for node in graph.node for each in node.attribute if each.name == "antialias" and each.i]
    shapes = {value.name: value.type.tensor_type.shape.dim for value in (*graph.value_info, *graph.output)}
    free = [node for node in graph.node if not all(each.dim_value for each in shapes[node.output[0]])]
    picks = {node.output[0] for node in free if node.op_type == "NonMaxSuppression"}
    assert [node.name for node in free if not picks & {*node.input, *node.output}] == []


def test_a_fixed_file_has_fixed_shapes_and_its_scores(fixed, demo_run, shapes):
    assert_shapes_are_fixed(fixed["file"])
    assert (fixed["batch"], fixed["sizes"]) == (2, "160x128")
    assert fixed["AP"]["bbox"]["exported"] == pytest.approx(fixed["AP"]["bbox"]["original"], abs=0.05)
    assert fixed["AP"]["bbox"]["original"] > 0.3
    assert fixed["latency_ms"] > 0
    Image.open(shapes / "images" / "val_001.jpg").resize((160, 128)).save("photo.jpg")
    exec(fixed["python"], scope := {})
    (ours,) = load(demo_run, "cpu").predict("photo.jpg", fixed["threshold"])
    assert len(ours)
    assert_allclose(scope["boxes"], ours.boxes, atol=0.1)
    assert scope["labels"].tolist() == ours.labels.tolist()


def test_pictures_of_any_size_and_number_are_fitted_to_a_fixed_file(fixed, demo_run, shapes, rcnn):
    picture = Image.open(shapes / "images" / "val_001.jpg").resize((160, 128))
    exported, (ours,) = load(fixed["file"]), load(demo_run, "cpu").predict(picture, 0.5)
    same, doubled, narrow = exported.predict([picture, picture.resize((320, 256)), picture.crop((0, 0, 50, 128))], 0.5)
    assert_allclose(same.boxes, ours.boxes, atol=0.1)
    assert same.names == ours.names != []
    assert_allclose(np.sort(doubled.boxes, 0) / 2, np.sort(ours.boxes, 0), atol=2)
    assert (narrow.boxes[:, 2] <= 50).all()
    shutil.copytree(shapes / "images", "photos", ignore=shutil.ignore_patterns("train*"))
    Path("photos/broken.jpg").write_bytes(b"\xff\xd8 no more")
    ran = rcnn("predict", fixed["file"], "photos", "--threshold", 0.001, "--json", status=None)
    assert ran.json["images"] == 6
    assert "broken.jpg" in ran.err
    assert "gives no score under" in ran.err


def test_an_export_is_scored_on_the_split_of_the_run_that_it_is_compared_with(fixed, demo_run, rcnn):
    rcnn("compare", demo_run / "model_best.safetensors", fixed["file"], "-o", "both")
    file = shutil.copy(fixed["file"], "no_suffix")
    scored = rcnn("eval", file, "--cfg", demo_run, "SKIP_MISSING_IMAGES=True", "-o", "alone", "--json").json
    assert scored["bbox"]["AP"] == pytest.approx(fixed["AP"]["bbox"]["exported"])
    assert Path("both/b/detections.json").read_bytes() == Path("alone/detections.json").read_bytes()


def test_a_mask_that_reaches_into_the_padding_is_cut_and_not_squashed():
    mask = np.zeros((1, 8, 8), np.float32)
    mask[:, :2] = 1  # the top 10 pixels of a box of 40, of which the picture has 20
    extras = {"masks": mask, "keypoints": np.array([[[5, 30, 0.5]]], np.float32)}
    found = ImageDetections(np.array([[0, 0, 40, 40]], np.float32), np.ones(1), np.ones(1, int), 1, extras)
    cut = onnx_runner._within(found, (100, 20))
    assert cut.boxes.tolist() == [[0, 0, 40, 20]]
    assert (cut.extras["masks"][0, :, 3] > 0.5).tolist() == [True] * 4 + [False] * 4
    assert cut.extras["keypoints"].tolist() == [[[5, 20, 0.5]]]


def test_what_an_export_cannot_do_is_refused(fixed, rcnn, quick, shapes):
    file, photos = fixed["file"], shapes / "images"
    assert "TEST.SCALE built in" in rcnn("predict", file, photos, "TEST.SCALE=64", status=2).err
    assert "TILE built in" in rcnn("predict", file, photos, "--tile", 64, status=2).err
    assert "exported with" in rcnn("predict", file, photos, "--precision", "bf16", status=2).err
    assert "can only be run" in rcnn(*quick, f"TRAIN.WEIGHTS={file}", status=2).err
    assert "can only be run" in rcnn("export", file, status=2).err
    Path("cut.onnx").write_bytes(Path(file).read_bytes()[:100_000])
    assert "cut off" in rcnn("predict", "cut.onnx", photos, status=2).err
    graph = onnx.load(file)
    del graph.metadata_props[:]
    onnx.save(graph, "bare.onnx")
    assert "Make it again from the weights" in rcnn("predict", "bare.onnx", photos, status=2).err


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "share"), [("fp16", 0.6), ("int8", 0.35)])
def test_a_lower_precision_is_smaller_and_keeps_its_ap(precision, share, rcnn, demo_run):
    scores = rcnn("export", demo_run, "--precision", precision, "-o", "low.onnx", "--json").json["AP"]["bbox"]
    assert scores["exported"] == pytest.approx(scores["original"], abs=0.03)
    assert Path("low.onnx").stat().st_size < share * (demo_run / "model_best.safetensors").stat().st_size


@pytest.mark.slow
def test_the_manuals_tile_loop_and_our_own_find_what_the_model_does(rcnn, demo_run, shapes):
    mosaic = Image.new("RGB", (480, 256))
    for place in range(6):
        picture = Image.open(shapes / "images" / f"val_00{place + 1}.jpg").resize((160, 128))
        mosaic.paste(picture, (place % 3 * 160, place // 3 * 128))
    mosaic.save("photo.jpg")
    rcnn("export", demo_run, "-o", "tiled.onnx", "TILE=192")
    (ours,), (exported,) = (
        each.predict("photo.jpg", 0.7) for each in (load(demo_run, overrides={"TILE": 192}), load("tiled.onnx"))
    )
    exec(blocks(ROOT / "docs" / "export.md", "python")[0], scope := {})
    assert len(ours) > 5
    for boxes in (exported.boxes, np.array(scope["kept"])[:, :4]):
        assert (np.abs(ours.boxes[:, None] - boxes).max(2).min(1) < 0.5).mean() > 0.7


def in_openvino(path, image, names):
    core = pytest.importorskip("openvino").Core()
    return core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(image).to_tuple()


def in_opencv(path, image, names):
    cv2 = pytest.importorskip("cv2")
    network = cv2.dnn.readNetFromONNX(path)
    network.setInput(cv2.Mat(image, wrap_channels=False))
    return network.forward(names)


@pytest.mark.slow
@pytest.mark.parametrize("run", [in_openvino, in_opencv])
@pytest.mark.parametrize("size", [None, "200x150"])
@pytest.mark.parametrize("kind", ["mask", "keypoint", "retinanet", "mask_c4"])
def test_other_runtimes_give_our_detections(kind, size, run, rcnn, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / f"{kind}-{size}"  # one export serves both runtimes
    model = untrained(kind, {"MODEL.CONVENTIONS": "detectron2", "RETINANET.INFERENCE_TH": 0.02})
    if not (path := folder / "model.onnx").exists():
        rcnn("export", model, "-o", path, *(["--size", size] if size else []))
    if size:
        assert_shapes_are_fixed(path)
    picture = photograph(200, 150)
    (ours,), image = load(model, "cpu").predict(picture), np.asarray(picture)
    outputs = run(str(path), image[None] if size else image, ["boxes", "scores", "labels", *ours._found.extras])
    boxes, scores, labels, *further = (each[0] if size else each for each in outputs)
    extras = dict(zip(ours._found.extras, further))
    assert (
        check.errors(ours._found, ours._found._replace(boxes=boxes, scores=scores, labels=labels, extras=extras))[0]
        < 0.5
    )
