"""With the same weights, the `detectron2` conventions give the numbers that Detectron2 itself gave.

`fixtures/detectron2.npz` holds the output of Detectron2 at commit 02b5c4e295e990042a714712c21dc79b731e8833, on a CPU
in float32, with torch 2.14.1, torchvision 0.29.1 and Pillow 13.1.0. Its inputs are made in `detectron2_models.py`.

Each model is Detectron2's ResNet-50 COCO baseline of that kind, and `group_norm` its Mask R-CNN with GroupNorm. These
keys were changed, and no others that bear on the numbers:

- Five classes. `RESNETS.WIDTH_PER_GROUP` is 4, or 32 with GroupNorm. The pyramid and both RoI heads are 32 wide.
- The test size is that of `Sizes`. With a pyramid, the RPN keeps 30 proposals a level before NMS and 80 after, in
  training as in testing, and an image has 40 detections. With none, those are 200, 12 and 20. `retinanet_300` has 300.
- An image's sample is 20,000 anchors and 256 RoIs, or 48 with no pyramid, which takes in every candidate.
- `dilated` has one box for all classes, `fast_mask` is Fast R-CNN with `MASK_ON`, and `recipe` is `faster` with a GIoU
  loss of weight 3 in the box head.

`cascade_mask` is its `Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml` with the same changes, run with torch 2.16.0 and
torchvision 0.29.2. Its losses are stored for each stage, where we report their sums.

Detections are `DefaultPredictor`'s. For Fast R-CNN, which that cannot feed, the image and its proposals went through
the same resize. An RPN's logits are stored as probabilities. Losses are of one batch of two images, drawn at their
resized size, with bit masks. Detectron2 divides RetinaNet's losses by a moving average of the number of positives,
where we take the batch's own, so that average was set to the batch's number.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as rle_ops

from rcnn_cli import load
from rcnn_cli.config.merge import Request
from rcnn_cli.data.loading.bilinear import interpolate
from rcnn_cli.data.loading.examples import unlabelled_example
from rcnn_cli.weights.load_detector import loaded_model
from rcnn_cli.weights.read import read_weights
from tests import detectron2_models as theirs
from tests.support import FAMILY, MASK_SIDE, RECIPE, batch_of, random_example, small_coco, words, write_coco

KINDS = [*(kind for kind in FAMILY if kind != "keypoint"), "group_norm", "cascade_mask"]
ON_STORED_PROPOSALS = ["fast", "fast_mask"]
WITHOUT_PYRAMID = ["c4", "dilated", "rpn_c4", "mask_c4"]
IMAGES = ["doubled", "shrunk"]
LOSS_NAMES = {"loss_box_reg": "loss_bbox", "loss_rpn_loc": "loss_rpn_bbox"}


def sizes_of(kind):
    return theirs.WITHOUT_PYRAMID if kind in WITHOUT_PYRAMID else theirs.WITH_PYRAMID


def settings_of(kind):
    """What the tensors do not show. The rest of the config is the importer's."""
    sizes = sizes_of(kind)
    before_nms, after_nms, rois, detections = (200, 12, 48, 20) if kind in WITHOUT_PYRAMID else (30, 80, 256, 40)
    settings = {
        "TEST.SCALE": sizes.short_side,
        "TEST.MAX_SIZE": sizes.max_side,
        "TEST.RPN_PRE_NMS_TOP_N": before_nms,
        "TEST.RPN_POST_NMS_TOP_N": after_nms,
        "TEST.DETECTIONS_PER_IM": detections,
        "TRAIN.SCALES": (sizes.short_side,),
        "TRAIN.MAX_SIZE": sizes.max_side,
        "TRAIN.IMS_PER_BATCH": 2,
        "TRAIN.RPN_PRE_NMS_TOP_N": before_nms,
        "TRAIN.RPN_POST_NMS_TOP_N": after_nms,
        "TRAIN.RPN_BATCH_SIZE_PER_IM": 20_000,
        "TRAIN.BATCH_SIZE_PER_IM": rois,
    }
    return settings | (RECIPE if kind == "recipe" else {})


@pytest.fixture(scope="module")
def weights_of(tmp_path_factory):
    """Gives the path of a kind's weights. Each file is written once, and removed because they come to nearly 500 MB."""
    folder = tmp_path_factory.mktemp("detectron2")

    def path_of(kind):
        if not (path := folder / f"{kind}.pkl").exists():
            theirs.write_weights(path, theirs.their_record(kind)["shapes"])
        return str(path)

    yield path_of
    for path in folder.iterdir():
        path.unlink()


def assert_detections_are_theirs(kind, image, boxes, scores, labels, masks=None):
    """Boxes within 0.02 px, scores within 2e-4, and each mask within 5 pixels. Near ties may come in either order."""
    expected = theirs.their_detections(kind, image)
    assert len(boxes) == len(expected["boxes"]) > 10
    ours = np.column_stack([boxes / 0.02, np.divide(scores, 2e-4), np.multiply(labels, 2)])
    stored = np.column_stack([expected["boxes"] / 0.02, expected["scores"] / 2e-4, expected["labels"] * 2])
    distances = np.abs(stored[:, None] - ours).max(2)
    assert distances.min(0).max() < 1
    assert distances.min(1).max() < 1
    if "mask" in kind or kind == "group_norm":
        paired = masks[distances.argmin(1)[: theirs.MASKS_KEPT]]
        assert (paired ^ theirs.their_masks(kind, image)).sum((1, 2)).max() <= 5


def assert_predicts_as_theirs(weights, kind, images, settings):
    detector = load(weights, "cpu", overrides=settings)
    for image in images:
        (found,) = detector.predict(theirs.image_of(sizes_of(kind).images[image]))
        assert_detections_are_theirs(kind, image, found.boxes, found.scores, found.labels, found.masks)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ON_STORED_PROPOSALS])
def test_detections_are_detectron2s(kind, weights_of):
    assert_predicts_as_theirs(weights_of(kind), kind, IMAGES, settings_of(kind))


def test_retinanet_suppresses_the_same_boxes_at_the_border(weights_of):
    settings = settings_of("retinanet") | {"TEST.DETECTIONS_PER_IM": 300}
    assert_predicts_as_theirs(weights_of("retinanet"), "retinanet_300", ["shrunk"], settings)


def test_an_image_that_pillow_has_enlarged_by_any_factor_gives_the_same_detections(weights_of):
    """We enlarge on the device and round once, where Pillow rounds after each axis. The two differ by a level."""
    detector = load(weights_of("faster"), "cpu", overrides=settings_of("faster"))
    image = Image.fromarray(theirs.image_of(sizes_of("faster").images["enlarged"]))
    example = unlabelled_example(image, detector.config)
    by_pillow = np.array(image.resize(example.transform.size.tolist(), Image.Resampling.BILINEAR))
    ours = interpolate(torch.from_numpy(example.pixels), example.transform, "eight_bit")
    assert np.abs(ours.numpy() - by_pillow).max() <= 1
    batch = batch_of(detector.config, [example._replace(pixels=by_pillow, is_resized=True)])
    (found,) = detector.model.detect(batch).by_image()
    assert_detections_are_theirs("faster", "enlarged", found.boxes, found.scores, found.labels)


@pytest.mark.parametrize("kind", ON_STORED_PROPOSALS)
def test_detections_on_stored_proposals_are_detectron2s(kind, weights_of, rcnn, tmp_path):
    sizes = {id: sizes_of(kind).images[image] for id, image in enumerate(IMAGES, 1)}
    coco = small_coco([[[10, 10, 50, 50]]] * 2, names="abcde")
    for image, annotation in zip(coco["images"], coco["annotations"]):
        image["width"], image["height"] = sizes[image["id"]]
        annotation["segmentation"] = [[10, 10, 60, 10, 60, 60]]
    data = write_coco(tmp_path, coco, pictures={id: theirs.image_of(size) for id, size in sizes.items()})
    inclusive = [theirs.proposals_in(size) - [0, 0, 1, 1] for size in sizes.values()]  # as Detectron's files are
    Path("proposals.pkl").write_bytes(pickle.dumps({"ids": list(sizes), "boxes": inclusive}))
    # Detectron2 scores every proposal. Detectron's default merges those that are alike at a sixteenth of the size.
    settings = settings_of(kind) | {"TEST.PROPOSAL_FILES": "proposals.pkl", "DEDUP_BOXES": 0}
    rcnn("eval", weights_of(kind), "--data", data, "--device", "cpu", "-o", "out", *words(settings))

    written = json.loads(Path("out/detections.json").read_text())
    for id, image in enumerate(IMAGES, 1):
        rows = [row for row in written if row["image_id"] == id]
        boxes, scores, labels = (np.array([row[key] for row in rows]) for key in ("bbox", "score", "category_id"))
        boxes[:, 2:] += boxes[:, :2]
        masks = np.array([rle_ops.decode(row["segmentation"]) for row in rows if "segmentation" in row], bool)
        assert_detections_are_theirs(kind, image, boxes, scores, labels, masks)


def training_example(config, size):
    example = random_example(config, 0, size)
    resized, scale = example.transform.size, np.tile(example.transform.scale, 2)
    boxes, labels = theirs.objects_in(size)
    example = example._replace(pixels=theirs.image_of(resized), is_resized=True, gt_boxes=boxes, gt_labels=labels)
    if config.MODEL.MASK_ON:
        extents = (theirs.mask_bands(boxes * scale, resized) / scale).astype(np.float32)
        example = example._replace(
            gt_masks=np.full((len(boxes), MASK_SIDE, MASK_SIDE), 255, np.uint8), gt_extents=extents
        )
    return example._replace(proposals=theirs.proposals_in(size)) if config.stored_proposals else example


@pytest.mark.parametrize("kind", KINDS)
def test_losses_and_gradients_are_detectron2s_when_every_candidate_is_sampled(kind, weights_of):
    # Of the recipe, Detectron2 has only the GIoU loss. roi_heads/test_targets.py checks the rest by hand.
    settings = settings_of(kind) | {"TRAIN.JITTERED_BOXES": 0, "TRAIN.SCORE_BY_IOU": False}
    model = loaded_model(read_weights(weights_of(kind)), Request((), settings))
    examples = [training_example(model.config, size) for size in sizes_of(kind).training]
    losses = model.losses(batch_of(model.config, examples))
    expected = {}
    for staged, loss in theirs.their_record(kind)["losses"].items():
        name = staged.partition("_stage")[0]
        name = LOSS_NAMES.get(name, name)
        expected[name] = expected.get(name, 0) + loss
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected, rel=1e-4)

    sum(losses.values()).backward()
    summaries, names = theirs.gradient_summaries(model.named_parameters())
    expected = theirs.their_gradients(kind)
    assert len(names) == len(expected)
    # Rounding tips a few ReLUs the other way, and PyTorch's GroupNorm rounds far worse on channels-last maps.
    tolerance = 3e-2 if kind == "group_norm" else 5e-3
    for name, ours, stored in zip(names, summaries, expected.tolist()):
        assert ours.tolist() == pytest.approx(stored, abs=tolerance * stored[0]), name
