"""Test-time augmentation, against a plain version that is written from Detectron's description."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torchvision.ops import batched_nms

from rcnn_cli import InputError, load
from rcnn_cli.data.loading.examples import SampleSpec, example_of
from rcnn_cli.inference.per_image import detect_one_image
from rcnn_cli.inference.runner import InferenceRunner
from rcnn_cli.model.build import build_detector
from rcnn_cli.runtime.device import Runtime
from rcnn_cli.structures import Detections
from tests.support import CPU, KEYPOINTS, MASKS, batch_of, demo_config, random_boxes
from tests.torchvision_models import photograph
from tests.untrained import untrained

PICTURE = photograph(120, 90)
ASKED = {"ENABLED": True, "H_FLIP": True, "SCALES": (96, 160), "SCALE_H_FLIP": True, "ASPECT_RATIOS": (1.5,)}
VIEWS = [
    (128, False, 1),
    (128, True, 1),
    (96, False, 1),
    (96, True, 1),
    (160, False, 1),
    (160, True, 1),
    (128, False, 1.5),
]


def flipped(boxes, width):
    return torch.stack([width - boxes[..., 2], boxes[..., 1], width - boxes[..., 0], boxes[..., 3]], -1)


def plainly(model, boxes):
    """For each view: its scale and flip, its batch and features, `boxes` in it, and the way back."""
    for scale, flip, ratio in VIEWS:
        image, stretch = PICTURE.resize((int(120 * ratio), 90), Image.Resampling.BILINEAR), torch.tensor([ratio, 1] * 2)
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else image
        there = flipped(boxes * stretch, image.width) if flip else boxes * stretch
        transform = SampleSpec(0, scale, 160 if scale == 128 else 4000).transform(image.size, model.config)
        batch = batch_of(model.config, [example_of(image, transform, model.config)._replace(proposals=there.numpy())])
        back = lambda it, f=flip, w=image.width, s=stretch: (flipped(it, w) if f else it) / s  # noqa: E731
        yield scale, flip, batch, model.pyramid(batch), there[None] * batch.scales.repeat(1, 2), back


def model_with(kind, *layers, **options):
    asked = {f"TEST.{kind}_AUG.{name}": value for name, value in (ASKED | options).items()}
    model = build_detector(demo_config(*layers, asked, {"TEST.DETECTIONS_PER_IM": 8, "TEST.SCORE_THRESH": 0.2}))
    model.requires_grad_(False).box_head.classes.weight.mul_(12)
    return model, InferenceRunner(model, Runtime(CPU))


@pytest.mark.parametrize(("scores_by", "boxes_by"), [("UNION", "UNION"), ("AVG", "AVG"), ("AVG", "ID")])
def test_boxes(scores_by, boxes_by):
    has_rpn, stored = scores_by == "UNION", torch.tensor(random_boxes(np.random.default_rng(0), 16, 120, 90))
    model, runner = model_with("BBOX", {"MODEL.FASTER_RCNN": has_rpn}, SCORE_HEUR=scores_by, COORD_HEUR=boxes_by)
    boxes, scores = [], []
    for _, _, batch, pyramid, _, back in plainly(model, stored):
        proposals = model.rpn.propose(pyramid, batch, training=False)
        logits, deltas = model.box_head(pyramid, proposals.boxes, proposals.valid)
        boxes.append(back(model.box_head.decode_boxes(proposals.boxes, deltas, batch))[proposals.valid])
        scores.append(logits.softmax(2)[proposals.valid][:, 1:])
    merge = {"UNION": torch.cat, "AVG": lambda each: sum(each) / len(each), "ID": lambda each: each[0]}
    boxes, scores = merge[boxes_by](boxes), merge[scores_by](scores)
    rows, classes = (scores > 0.2).nonzero().T
    kept = batched_nms(boxes[rows, classes], scores[rows, classes], classes, 0.5)[:8]
    found = detect_one_image(runner, PICTURE, stored.numpy())
    assert_close(torch.tensor(found.boxes), boxes[rows, classes][kept], atol=1e-2, rtol=0)
    assert_close(torch.tensor(found.scores), scores[rows, classes][kept], atol=1e-4, rtol=0)


@pytest.mark.parametrize("heuristic", ["SOFT_AVG", "SOFT_MAX", "LOGIT_AVG"])
def test_masks(heuristic):
    model, runner = model_with("MASK", MASKS, HEUR=heuristic)
    found, masks = detect_one_image(runner, PICTURE), []
    for _, flip, _, pyramid, rois, _ in plainly(model, torch.tensor(found.boxes)):
        mask = model.mask_head(pyramid, rois, torch.tensor(found.labels)[None], torch.ones(1, 8, dtype=bool))[
            0
        ].sigmoid()
        masks.append(mask.flip(2) if flip else mask)
    masks = torch.stack(masks).double()
    expected = {"SOFT_AVG": masks.mean(0), "SOFT_MAX": masks.amax(0), "LOGIT_AVG": masks.logit().mean(0).sigmoid()}
    assert_close(torch.tensor(found.extras["masks"]), expected[heuristic].float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("heuristic", "by_size"), [("HM_AVG", True), ("HM_MAX", True), ("HM_AVG", False)])
def test_keypoints(heuristic, by_size):
    boxes = detect_one_image(model_with("KPS", KEYPOINTS)[1], PICTURE).boxes
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    model, runner = model_with("KPS", KEYPOINTS, HEUR=heuristic, SCALE_SIZE_DEP=by_size, AREA_TH=int(areas.mean()))
    by_object, valid = [[] for _ in boxes], torch.ones(1, 8, dtype=bool)
    views = list(plainly(model, torch.tensor(boxes)))
    for scale, flip, _, pyramid, rois, _ in views:
        for kept, area, maps in zip(by_object, areas, model.keypoint_head(pyramid, rois, valid)[0]):
            if not by_size or scale != (160 if area >= int(areas.mean()) else 96):
                kept.append(maps[[2, 1, 0]].flip(2) if flip else maps)
    merged = torch.stack(
        [(torch.mean if heuristic == "HM_AVG" else torch.amax)(torch.stack(it), 0) for it in by_object]
    )
    detections = Detections(torch.tensor(boxes)[None], None, None, valid, None, {})
    expected = model.keypoint_head.points(merged[None], detections, views[0][2])[0]
    assert_close(torch.tensor(detect_one_image(runner, PICTURE).extras["keypoints"]), expected, atol=1e-3, rtol=0)


def test_what_cannot_be_merged_is_refused():
    with pytest.raises(InputError, match="SCORE_HEUR 'AVG' is not supported with an RPN"):
        load(untrained(), "cpu", overrides={"TEST.BBOX_AUG.ENABLED": True, "TEST.BBOX_AUG.SCORE_HEUR": "AVG"})
    with pytest.raises(InputError, match="FLIP_IDX is empty"):
        load(untrained("keypoint", {"KRCNN.FLIP_IDX": (), "TEST.KPS_AUG.ENABLED": True, "TEST.KPS_AUG.H_FLIP": True}))
