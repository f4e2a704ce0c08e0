"""Reading keypoints, and what mirrors, turns and crops do to them."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from PIL import Image

from rcnn_cli.config.merge import Request
from rcnn_cli.config.skeletons import COCO_NAMES, mirror_twins
from rcnn_cli.data.dataset import TEXT
from rcnn_cli.data.fit_config import fitted_to
from rcnn_cli.data.formats.coco_results import Results, encode_results
from rcnn_cli.data.loading.augment import augmented_example
from rcnn_cli.data.loading.examples import SampleSpec, training_example
from tests.scenes import check, read, save
from tests.support import KEYPOINTS, demo_config, seeds, small_coco, write_coco

ON = {"MODEL.KEYPOINTS_ON": True}
POINTS = [30, 30, 2, 50, 30, 1, 40, 50, 2]


def posed(names=("left_eye", "right_eye", "nose"), points=POINTS, count=2, **category):
    coco = small_coco([[[20, 20, 40, 40]]] * count, names=["face"])
    coco["categories"][0] |= {"keypoints": list(names), **category}
    for row in coco["annotations"]:
        row["keypoints"] = points
    return coco


def fitted(coco, **settings):
    file = write_coco(Path("data"), coco)
    train = read(file, val=file, **ON)[0].train
    return fitted_to(train, demo_config(ON, settings, {"MODEL.NUM_CLASSES": -1}), Request((), {}))


@pytest.mark.parametrize(
    ("names", "twins"),
    [
        (COCO_NAMES[:5], (0, 2, 1, 4, 3)),
        (["LEye", "REye", "Neck", "lip"], (1, 0, 2, 3)),
        (["Paw L", "spine1", "paw_r"], (2, 1, 0)),
        (["tl", "tr", "br", "bl"], (1, 0, 3, 2)),
        (["head", "tailTip"], (0, 1)),
        (["0", "1"], ()),
        (["links", "rechts"], ()),
        (["left_eye", "right_eye", "left_ear"], ()),
    ],
)
def test_twins_are_told_by_their_names_or_not_at_all(names, twins):
    assert mirror_twins(names) == twins


def test_mirroring_is_off_unless_the_twins_are_known():
    unnamed = ["a", "b", "c"]
    config = fitted(posed(unnamed), **{"AUGMENT.QUARTER_TURNS": True})
    assert (config.TRAIN.USE_FLIPPED, config.AUGMENT.QUARTER_TURNS, config.KRCNN.NAMES) == (
        False,
        False,
        ("a", "b", "c"),
    )
    for config in (fitted(posed(unnamed, flip_idx=[0, 2, 1])), fitted(posed(unnamed), **{"KRCNN.FLIP_IDX": (0, 2, 1)})):
        assert (config.TRAIN.USE_FLIPPED, config.KRCNN.FLIP_IDX) == (True, (0, 2, 1))


def test_a_validation_file_may_list_its_points_in_another_order():
    train = write_coco(Path("a"), posed())
    val = write_coco(Path("b"), posed(["nose", "left_eye", "right_eye"], POINTS[6:] + POINTS[:6]), "val.json")
    dataset = read(train, val=val, **ON)[0].val
    assert dataset.objects.keypoints[0].ravel().tolist() == POINTS
    it = dataset.objects
    results = Results(it.images, it.labels, it.boxes_xywh, np.ones(2), it.areas, np.zeros(2, TEXT), it.keypoints)
    assert json.loads(encode_results(results, dataset))[0]["keypoints"] == POINTS[6:] + POINTS[:6]


def test_pictures_of_background_may_come_first():
    empty, file = write_coco(Path("a"), small_coco([[]], names=["face"])), write_coco(Path("b"), posed())
    assert read(empty, file, val=file, **ON)[0].train.skeleton.flip_idx == (1, 0, 2)


@pytest.mark.parametrize(
    ("change", "said", "status"),
    [
        ({"points": []}, "no annotation has any", 2),
        ({"points": [0.3, 0.3, 2] * 3}, "in fractions of the picture", 2),
        ({"flip_idx": [1, 2, 0]}, "does not pair the points up", 2),
        ({"points": [90, 70, 2] * 3}, "most keypoints outside its `bbox`", 0),
        ({"points": [[30, 30, 2], [50, 30, 2], [40, 50, 2]]}, "", 0),
    ],
)
def test_faulty_keypoints_are_named(change, said, status, rcnn):
    file = write_coco(Path("data"), posed(**change))
    found = check(rcnn, "--cfg", "demo", "--data", file, "--val", file, "MODEL.KEYPOINTS_ON=True", status=status)[1]
    assert said in found if said else "`keypoints`" not in found


def test_yolo_poses_bring_their_twins():
    for folder in ("images", "labels"):
        Path("pose", folder).mkdir(parents=True)
    Image.new("RGB", (100, 50), "grey").save("pose/images/a.png")
    Path("pose/labels/a.txt").write_text("0 0.5 0.5 0.4 0.4 0.4 0.5 2 0 0 0")
    save("pose/data.yaml", {"train": "images", "names": ["x"], "kpt_shape": [2, 3], "flip_idx": [1, 0]})
    train = read("pose", **ON)[0].train
    assert (train.objects.keypoints.tolist(), train.skeleton.flip_idx) == ([[[40, 25, 2], [0, 0, 0]]], (1, 0))


@pytest.fixture(scope="module")
def faces(tmp_path_factory):
    """Both eyes are red and the nose is green, so only which way round they go tells the eyes apart."""
    pixels = np.zeros((80, 100, 3), np.uint8)
    for x, y, channel in ((30, 30, 0), (50, 30, 0), (40, 50, 1)):
        pixels[y - 3 : y + 4, x - 3 : x + 4, channel] = 255
    file = write_coco(tmp_path_factory.mktemp("faces"), posed(), pictures={1: pixels, 2: pixels})
    return read(file, val=file, **ON)[0].train


@pytest.mark.parametrize("tile", [0, 64])
@settings(max_examples=12)
@given(seed=seeds)
def test_points_stay_on_their_pixels_and_keep_their_handedness(faces, tile, seed):
    augment = {"AUGMENT.QUARTER_TURNS": True, "AUGMENT.MOSAIC": 0.5, "AUGMENT.ZOOM": (0.8, 1.2), "TILE": tile}
    config = demo_config(KEYPOINTS, augment, {"KRCNN.FLIP_IDX": faces.skeleton.flip_idx})
    example = augmented_example(training_example, faces, SampleSpec(0, 128, 160, bool(seed % 2), seed), config)
    for points in example.gt_keypoints:
        for (x, y, is_labelled), channel in zip(points, (0, 0, 1)):
            around = example.pixels[max(0, int(y) - 1) : int(y) + 1, max(0, int(x) - 1) : int(x) + 1, channel]
            assert not is_labelled or around.max() > 200
        if points[:, 2].all():
            assert np.linalg.det(points[1:, :2] - points[0, :2]) > 0
