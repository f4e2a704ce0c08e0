"""Pictures of more than 8 bits."""

import hashlib
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from rcnn_cli import load
from rcnn_cli.data.images.bit_depth import extent_of, range_for, to_eight_bits
from rcnn_cli.data.images.decode import read_image
from rcnn_cli.export.torchvision import _python_for_use
from rcnn_cli.inference.onnx_runner import OnnxRunner
from tests.support import demo_config, small_coco, write_coco
from tests.torchvision_models import photograph
from tests.untrained import untrained


def scene(ground, warm, noise, seed=0, dtype=np.uint16):
    """[80, 100, 1], with a small warm object at (10, 20)."""
    levels = ground + np.random.default_rng(seed).integers(0, noise + 1, (80, 100, 1))
    levels[20:26, 10:16] += warm
    return levels.astype(dtype)


def contrast(levels, pixel_range):
    greys = to_eight_bits(levels, pixel_range).astype(int)
    return np.median(greys[20:26, 10:16]) - np.median(greys[40:, 40:])


def test_levels_are_spread_evenly_and_clipped():
    levels = np.array([np.nan, -np.inf, 900, 1000, 1002, 1255, 1510, 9000], np.float32).reshape(1, -1, 1)
    assert to_eight_bits(levels, (1000, 1510)).ravel().tolist() == [0, 0, 0, 0, 1, 128, 255, 255]


@given(st.integers(1, 50_000), st.integers(20, 10_000), st.booleans(), st.booleans(), st.booleans())
def test_an_object_keeps_its_contrast_despite_stuck_pixels_borders_and_blank_frames(ground, warm, stuck, edge, blank):
    scenes = [scene(ground, warm, warm // 10, seed) for seed in range(3)]
    if stuck:
        scenes[0][3, 3], scenes[0][:, 77] = 64_000, 1
    if edge:
        scenes[1][:8], scenes[1][:, :4] = 0, 65535
    fitted = range_for([extent_of(each) for each in scenes + [np.zeros_like(scenes[0])] * blank])
    assert contrast(scenes[2], fitted) >= 150  # of 255: the object is 1 / 1.1 of the range, which margins widen by half


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        (scene(0, 3000, 0), (0, 3000)),
        (scene(-1000, 1400, 0, dtype=np.int16), (-1000, 400)),
        (scene(20, 17, 0, dtype=np.float32), (20, 37)),
        (scene(7000, 45_000, 100), ()),
        (scene(500, 0, 0), ()),
    ],
)
def test_the_range_of_simple_pictures(levels, expected):
    assert range_for([extent_of(levels)]) == expected


def write_colour(name, levels):
    """16-bit RGB, which Pillow cannot write."""
    height, width, _ = levels.shape
    if name.endswith("png"):
        rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)
        chunks = [
            b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0),
            b"IDAT" + zlib.compress(rows),
            b"IEND",
        ]
        body = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
        return Path(name).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(body))
    is_packed, pixels = "packed" in name, levels.astype("<u2").tobytes()
    pixels = zlib.compress(pixels) if is_packed else pixels
    tags = {256: width, 257: height, 258: 16, 259: 8 if is_packed else 1, 262: 2, 273: 110, 277: 3, 279: len(pixels)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return Path(name).write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + pixels)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "packed.tif"])
def test_16_bit_colour_is_read_whole(name):
    levels = np.random.default_rng(0).integers(4096, size=(5, 7, 3))
    write_colour(name, levels)
    assert_array_equal(read_image(name, pixel_range=(0, 4095)).image, (levels * 255 / 4095).round())
    assert_array_equal(read_image(name, pixel_range=()).image, Image.open(name))


def test_digests_that_runs_store_are_of_the_top_8_bits():
    levels = scene(29_500, 500, 60)
    Image.fromarray(levels[..., 0]).save("a.png")
    top_bits = (levels / 257).round().astype(np.uint8).repeat(3, 2)
    assert read_image("a.png").digest() == int.from_bytes(hashlib.sha1(top_bits.tobytes()).digest()[:8])


def thermal_data():
    coco = small_coco([[[10, 20, 6, 6]]] * 4, names=("b",))
    pictures = {id: scene(29_500, 450, 60, id)[..., 0] for id in range(1, 5)}
    for picture in pictures.values():
        picture[0, :2] = 29_500, 30_010
    return write_coco(Path("data"), coco, pictures=pictures)


def test_training_fits_the_range_and_the_weights_carry_it_to_predict(rcnn, quick):
    rcnn(*quick[:3], *quick[5:], "--data", thermal_data(), "SOLVER.MAX_ITER=1", "-o", "run")
    detector = load(Path("run/model_best.safetensors").rename("alone.safetensors"), "cpu", cfg="finetune_small")
    assert detector.config.PIXEL_RANGE == (29_500, 30_010)
    levels = np.asarray(Image.open(path := "data/images/p1.png"))
    by_hand = ((levels - 29_500) / 2).round().astype(np.uint8)
    expected, *others = detector.predict([by_hand, path, Image.open(path), levels, levels.astype("f")], 0)
    assert len(expected)
    for found in others:
        assert_array_equal(found.boxes, expected.boxes)


@pytest.mark.parametrize(("pixel_range", "is_named"), [((), True), ((20_000, 21_000), True), ((0, 4095), False)])
def test_a_picture_that_the_models_range_would_blank_is_named(pixel_range, is_named, rcnn):
    Image.fromarray(scene(100, 3000, 50)[..., 0]).save("twelve.png")
    said = rcnn("predict", untrained("faster", {"PIXEL_RANGE": pixel_range}), "twelve.png", "--no-pictures").err
    assert ("twelve.png has levels from 100 to" in said) == is_named


def test_eval_names_a_picture_that_the_models_range_would_blank(rcnn):
    model = untrained("faster", {"PIXEL_RANGE": (0, 4095)})
    assert "p1.png has levels from 29500 to 30010" in rcnn("eval", model, "--data", thermal_data()).err


def test_the_exports_scale_levels_as_predict_does():
    runtime, graph = pytest.importorskip("onnxruntime"), pytest.importorskip("rcnn_cli.export.onnx.preprocess")
    deep, plain = (
        runtime.InferenceSession(graph.preprocessing_graph(demo_config(layer), 10).SerializeToString())
        for layer in ({"PIXEL_RANGE": (-10, 500)}, {})
    )
    greys = np.asarray(photograph(90, 70)).copy()
    levels = greys * np.float32(2) - 10
    greys[0, :3], levels[0, :3] = [[0], [0], [255]], [[np.nan], [-99], [999]]
    for channels in ([0, 1, 2], [0]):
        expected = plain.run(None, {"image": np.broadcast_to(greys[..., channels], greys.shape).copy()})[0]
        assert_array_equal(deep.run(None, {"image": levels[..., channels]})[0], expected)
    config = demo_config({"PIXEL_RANGE": (-10, 500)})
    runner = OnnxRunner(graph.preprocessing_graph(config, 10).SerializeToString(), config)
    assert_allclose(runner.feed([Image.fromarray(greys)]), greys * 2.0 - 10)  # which the graph scales back
    exec(_python_for_use(demo_config({"PIXEL_RANGE": (-10, 500)}), 0.4), scope := {})
    assert_allclose(scope["scaled"](torch.tensor([[[-99, 92, 999]]])), [[[0, 0.2, 1]]] * 3)
    assert scope["threshold"] == 0.4
