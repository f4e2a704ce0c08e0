"""With the same weights, the `torchvision` conventions give torchvision's own numbers."""

import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from rcnn_cli import load
from rcnn_cli.config.merge import Request
from rcnn_cli.ops.fast import conv_winograd
from rcnn_cli.runtime.fast_paths import kernels_with
from rcnn_cli.weights.load_detector import loaded_model
from rcnn_cli.weights.read import read_weights
from tests.support import SHARED, batch_of, needs_shared, random_example
from tests.torchvision_models import SIZES, assert_same_detections, photograph, their_detections, their_model


@pytest.mark.parametrize("plain", [pytest.param(True, marks=pytest.mark.slow), False])
@pytest.mark.parametrize(("kind", "depth"), [("faster", 18), ("faster", 50), ("mask", 18), ("retinanet", 18)])
def test_detections(kind, depth, plain):
    theirs = their_model(kind, depth)
    torch.save(theirs.state_dict(), "theirs.pth")
    ours = load("theirs.pth", "cpu", plain=plain, overrides=SIZES)
    for picture in (photograph(131, 97), photograph(301, 452)):
        found, expected = ours.predict(picture)[0], their_detections(theirs, picture)
        pairs = assert_same_detections(
            found.boxes, found.scores, [ours.category_ids[label - 1] for label in found.labels], expected
        )
        if kind == "mask":
            masks = expected["masks"][pairs, 0].numpy() > 0.5
            assert masks.any()
            assert (found.masks & masks).sum() / (found.masks | masks).sum() > 0.995


@needs_shared
@pytest.mark.slow
def test_predict_gives_their_detections_on_real_photographs(rcnn):
    theirs, paths = their_model("faster", 50), sorted((SHARED / "data" / "coco-sample" / "images").iterdir())[:3]
    torch.save(theirs.state_dict(), "theirs.pth")
    rcnn(
        "predict",
        "theirs.pth",
        *paths,
        "--threshold",
        0.05,
        "--device",
        "cpu",
        "-o",
        "out",
        *(f"{key}={value}" for key, value in SIZES.items()),
    )

    written = json.loads(Path("out/detections.json").read_text())
    for path in paths:
        rows = [row for row in written if row["file_name"] == str(path)]
        boxes = np.array([row["bbox"] for row in rows])
        boxes[:, 2:] += boxes[:, :2]
        expected = their_detections(theirs, Image.open(path).convert("RGB"))
        assert_same_detections(boxes, [row["score"] for row in rows], [row["category_id"] for row in rows], expected)


@pytest.mark.parametrize("fast_paths", [(), ("rows", "onednn", "winograd")])
@pytest.mark.parametrize("kind", ["faster", "retinanet"])
def test_losses_and_gradients_when_every_candidate_is_sampled(kind, fast_paths, monkeypatch):
    monkeypatch.setattr(conv_winograd, "_FEWEST_TILES", 0)  # these images are too small for it
    monkeypatch.setattr(conv_winograd._Winograd, "apply", winograd := Mock(wraps=conv_winograd._Winograd.apply))
    everything = {"rpn_batch_size_per_image": 10**6, "box_batch_size_per_image": 10**4, "rpn_post_nms_top_n_train": 60}
    theirs = their_model(kind, 18, **(everything if kind == "faster" else {})).train()
    torch.save(theirs.state_dict(), "theirs.pth")
    settings = {"TRAIN.RPN_BATCH_SIZE_PER_IM": 10**6, "TRAIN.BATCH_SIZE_PER_IM": 10**4, "TRAIN.RPN_POST_NMS_TOP_N": 60}
    settings |= {"TRAIN.SCALES": (SIZES["TEST.SCALE"],), "TRAIN.MAX_SIZE": SIZES["TEST.MAX_SIZE"]}
    ours = loaded_model(read_weights("theirs.pth"), Request((), settings)).with_kernels(kernels_with(fast_paths))
    examples = [random_example(ours.config, seed, size) for seed, size in enumerate([(120, 90), (101, 113)])]

    first_label = 1 if kind == "retinanet" else 0  # its label 0 is our first class
    pictures = [torch.from_numpy(example.pixels).permute(2, 0, 1) / 255 for example in examples]
    targets = [
        {"boxes": torch.from_numpy(each.gt_boxes), "labels": torch.from_numpy(each.gt_labels) - first_label}
        for each in examples
    ]
    expected, losses = theirs(pictures, targets), ours.losses(batch_of(ours.config, examples))
    names = {
        "loss_classifier": "loss_cls",
        "loss_box_reg": "loss_bbox",
        "loss_objectness": "loss_rpn_cls",
        "loss_rpn_box_reg": "loss_rpn_bbox",
        "classification": "loss_cls",
        "bbox_regression": "loss_bbox",
    }
    assert_close(losses, {names[name]: loss for name, loss in expected.items()}, rtol=2e-4, atol=1e-6)

    assert winograd.called == ("winograd" in fast_paths)
    sum(expected.values()).backward()
    sum(losses.values()).backward()
    gradients = {name: weight.grad for name, weight in theirs.named_parameters() if weight.grad is not None}
    torch.save(theirs.state_dict() | gradients, "gradients.pth")  # importing them gives our names and layout
    expected = read_weights("gradients.pth").tensors
    trained = {name: weight.grad for name, weight in ours.named_parameters() if weight.requires_grad}
    assert len(trained) == len(gradients)
    for name, gradient in trained.items():
        assert (gradient - expected[name]).norm() <= 5e-3 * expected[name].norm() + 1e-7, name


@pytest.mark.slow
def test_keypoints_and_their_loss():
    few = {"box_detections_per_img": 6, "rpn_post_nms_top_n_train": 8, "box_batch_size_per_image": 64}
    theirs, picture = their_model("keypoint", 18, **few), photograph(301, 452)
    torch.save(theirs.state_dict(), "theirs.pth")
    [found] = load("theirs.pth", "cpu", overrides=SIZES | {"TEST.DETECTIONS_PER_IM": 6}).predict(picture)
    expected = their_detections(theirs, picture)
    pairs = assert_same_detections(found.boxes, found.scores, found.labels, expected)
    apart = np.abs(found.keypoints - expected["keypoints"][pairs].numpy())[..., :2].max(2)
    assert (apart < 0.1).mean() > 0.97  # of two peaks that all but tie, rounding may choose either

    settings = {
        "TRAIN.SCALES": (160,),
        "TRAIN.MAX_SIZE": 224,
        "TRAIN.RPN_POST_NMS_TOP_N": 8,
        "TRAIN.BATCH_SIZE_PER_IM": 64,
    }
    ours = loaded_model(read_weights("theirs.pth"), Request((), settings | {"TRAIN.IMS_PER_BATCH": 1}))
    example = random_example(ours.config, 0, (120, 90))
    targets = {name: torch.from_numpy(getattr(example, f"gt_{name}")) for name in ("boxes", "labels", "keypoints")}
    with torch.no_grad():
        expected = theirs.train()([torch.from_numpy(example.pixels).permute(2, 0, 1) / 255], [targets])
        loss = ours.with_kernels(kernels_with(["rows"])).losses(batch_of(ours.config, [example]))["loss_keypoints"]
    assert_close(loss, expected["loss_keypoint"], rtol=2e-4, atol=0)
