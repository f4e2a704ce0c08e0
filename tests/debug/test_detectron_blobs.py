"""`inspect-anchors` and `dump-blobs` against arrays that Detectron produced."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rcnn_cli.config.merge import Request
from rcnn_cli.config.parse import read_layers
from rcnn_cli.data.sources.locate import data_settings
from rcnn_cli.debug.detectron_blobs import field_side
from rcnn_cli.debug.minibatch import Minibatch
from rcnn_cli.debug.minibatch_choice import pick
from rcnn_cli.model.build import anchor_grid
from tests.support import Golden, golden_names, needs_shared

pytestmark = needs_shared


def image_ids(case):
    return [str(image["id"]) for image in json.loads(str(case["coco"]))["images"]]


def minibatch(case, folder, ids=None, flipped=None, **settings):
    """As `dump-blobs --image` makes it, but with a say in the flips."""
    _, cfg, _, data = case.arguments(folder)
    request = Request(tuple(read_layers(str(cfg))), data_settings(data) | settings)
    dataset, spec, config = pick(request.build(), request, ids or image_ids(case), None, None, is_trained=False)
    samples = (
        spec.samples
        if flipped is None
        else [sample._replace(flipped=bool(flip)) for sample, flip in zip(spec.samples, flipped)]
    )
    return Minibatch(dataset, spec._replace(samples=samples), config, on_field=True).blobs


def assert_same_layout(blobs, case):
    assert list(blobs) == case["blob_names"].tolist()
    for name in blobs:
        if f"blob_{name}" in case:
            assert (blobs[name].dtype, blobs[name].shape[1:]) == (
                case[f"blob_{name}"].dtype,
                case[f"blob_{name}"].shape[1:],
            )


@pytest.mark.parametrize("name", golden_names("anchors"))
def test_anchors(name, rcnn, tmp_path):
    case = Golden(name)
    shown = rcnn("inspect-anchors", *case.arguments(tmp_path), "--json").json
    assert shown["total_anchors"] == case["total_anchors"]
    assert [level["stride"] for level in shown["levels"]] == case["strides"].tolist()
    assert [level["field_size"] for level in shown["levels"]] == case["field_sizes"].tolist()
    anchors = anchor_grid(case.config())(*[field_side(case.config())] * 2)
    for level, suffix, boxes in zip(shown["levels"], case["suffixes"], anchors.boxes.split(anchors.counts)):
        assert_allclose(level["cell_anchors"], case[f"cell_anchors{suffix}"], atol=1e-3)
        field = boxes.view(level["field_size"], level["field_size"], -1, 4)
        assert_allclose(field[tuple(case[f"probe_yxa{suffix}"].T)], case.boxes(f"probe_boxes{suffix}"), atol=1e-3)


@pytest.mark.parametrize("name", golden_names("rpn"))
def test_rpn_targets_before_sampling(name, rcnn, tmp_path):
    case = Golden(name)
    arguments = [*case.arguments(tmp_path), "--json"]
    ran = rcnn("dump-blobs", *arguments, "--image", image_ids(case)[0], "TRAIN.RPN_BATCH_SIZE_PER_IM", 4_000_000)
    blobs = np.load(ran.json["file"], allow_pickle=False)
    assert_allclose(blobs["im_info"], case["im_info"], rtol=1e-6)
    assert blobs["data"].shape == tuple(case["data_shape"])
    for suffix in case["suffixes"]:
        labels = case[f"labels{suffix}"]
        assert_array_equal(blobs[f"rpn_labels_int32_wide{suffix}"], labels)
        _, sample, y, x = np.unravel_index(case[f"fg_inds{suffix}"], labels.shape)
        targets = blobs[f"rpn_bbox_targets_wide{suffix}"].reshape(-1, 4, *labels.shape[2:])
        assert_allclose(targets[sample, :, y, x], case[f"fg_targets{suffix}"], atol=1e-4)
    if case["kept_for_training"]:
        coverage = rcnn("inspect-anchors", *arguments).json["coverage"]
        assert round(coverage["mean_positives"] * coverage["boxes"]) == case["counts_fg_bg_ignored"][0]


@pytest.mark.parametrize("name", ["minibatch/faster_fpn", "minibatch/faster_c4"])
def test_a_sampled_minibatch_is_legal_and_laid_out_as_detectrons(name, tmp_path):
    case = Golden(name)
    chosen = [str(id) for id in case["image_ids"]], case["flipped"]
    blobs, everything = (
        minibatch(case, tmp_path, *chosen, **{"TRAIN.RPN_BATCH_SIZE_PER_IM": count}) for count in (256, 10**6)
    )
    assert_same_layout(blobs, case)
    assert_allclose(blobs["data"], case["blob_data"], atol=5e-3)
    assert_allclose(blobs["im_info"], case["blob_im_info"])
    names = [name for name in blobs if "labels" in name]
    sampled = sum((blobs[name] >= 0).sum((1, 2, 3)) for name in names)
    assert_array_equal(sampled, np.minimum(256, sum((everything[name] >= 0).sum((1, 2, 3)) for name in names)))
    for name in names:
        for labels in (blobs[name], case[f"blob_{name}"]):
            assert_array_equal(labels[labels >= 0], everything[name][labels >= 0])
        wide, inside, outside = (
            blobs[name].repeat(4, 1),
            *(name.replace("labels_int32", f"bbox_{side}_weights") for side in ("inside", "outside")),
        )
        assert_array_equal(blobs[inside], wide == 1)
        assert_allclose(blobs[outside], (wide >= 0) / sampled[:, None, None, None], rtol=1e-6)
        targets = name.replace("labels_int32", "bbox_targets")
        assert_allclose(blobs[targets], case[f"blob_{targets}"], atol=1e-4)  # there are too few positives to drop any


@pytest.mark.parametrize("name", [*golden_names("retinanet"), "minibatch/retinanet"])
def test_retinanet_blobs(name, tmp_path):
    case = Golden(name)
    chosen = ([str(id) for id in case["image_ids"]], case["flipped"]) if "flipped" in case else ()
    blobs = minibatch(case, tmp_path, *chosen)
    assert_same_layout(blobs, case)
    for name, blob in blobs.items():
        if f"blob_{name}" in case:
            outside = f"loc_outside{name[-5:]}"
            expected = (
                case[f"blob_{name}"][~case[outside]] if "roi" in name and outside in case else case[f"blob_{name}"]
            )
            assert_allclose(blob, expected, atol=5e-3 if name == "data" else 1e-4, err_msg=name)


def by_place(rois):
    return np.lexsort(rois.round(2).T[::-1])


@pytest.mark.parametrize("name", golden_names("fast_rcnn", "precomputed*"))
def test_fast_rcnn_candidates(name, tmp_path):
    case = Golden(name)
    assert list(minibatch(case, tmp_path)) == ["data", *case["blob_names"]]
    blobs = minibatch(case, tmp_path, **{"TRAIN.BATCH_SIZE_PER_IM": 4000})
    fixed = {
        key: case[f"fixed_{key}" if f"fixed_{key}" in case else key]
        for key in ("is_fg", "is_bg", "max_classes", "bbox_targets")
    }
    used = fixed["is_fg"] | fixed["is_bg"]
    rois = case["boxes"][used] * np.float32(case["im_scale"])
    ours, theirs = by_place(blobs["rois"]), by_place(rois)
    assert_allclose(blobs["rois"][ours, 1:], rois[theirs], atol=1e-3)
    assert_array_equal(blobs["labels_int32"][ours], (fixed["max_classes"] * fixed["is_fg"])[used][theirs])
    targets = fixed["bbox_targets"][used][theirs]
    expected = np.zeros((len(targets), case["blob_bbox_targets"].shape[1] // 4, 4))
    expected[np.arange(len(targets)), targets[:, 0].astype(int)] = targets[:, 1:]
    assert_allclose(blobs["bbox_targets"][ours], expected.reshape(len(targets), -1), atol=1e-4)
    if "rois_fpn2" in blobs:
        by_level = np.concatenate([blobs[f"rois_fpn{level}"] for level in range(2, 6)])
        assert_array_equal(by_level[blobs["rois_idx_restore_int32"]], blobs["rois"])


def test_fast_rcnn_minibatch(tmp_path):
    case = Golden("minibatch/fast_fpn")
    blobs = minibatch(case, tmp_path, [str(id) for id in case["image_ids"]], case["flipped"])
    assert_same_layout(blobs, case)
    assert_allclose(blobs["data"], case["blob_data"], atol=5e-3)
    assert_array_equal(blobs["rois"][:, 0], case["blob_rois"][:, 0])
    assert_array_equal(blobs["labels_int32"] > 0, case["blob_labels_int32"] > 0)


def test_mask_targets_differ_only_at_their_edges(tmp_path):
    case = Golden("mask/targets")
    blobs = minibatch(case, tmp_path, ["1", "1"], case["flipped"])
    assert_same_layout(blobs, case)
    assert_array_equal(blobs["roi_has_mask_int32"], case["blob_roi_has_mask_int32"])
    ours, theirs = by_place(blobs["mask_rois"]), by_place(case["blob_mask_rois"])
    assert_allclose(blobs["mask_rois"][ours], case["blob_mask_rois"][theirs], atol=1e-3)
    ours, theirs = blobs["masks_int32"][ours], case["blob_masks_int32"][theirs]
    assert_array_equal(ours < 0, theirs < 0)
    ious = ((ours > 0) & (theirs > 0)).sum(1) / ((ours > 0) | (theirs > 0)).sum(1)
    print(f"mean IoU {ious.mean():.4f}, least {ious.min():.4f}")
    assert ious.mean() > 0.95


def test_keypoint_targets(tmp_path):
    case = Golden("keypoint/targets")
    blobs = minibatch(case, tmp_path, ["1", "1"], case["flipped"])
    assert_same_layout(blobs, case)
    ours, theirs = by_place(blobs["keypoint_rois"]), by_place(case["blob_keypoint_rois"])
    assert_allclose(blobs["keypoint_rois"][ours], case["blob_keypoint_rois"][theirs], atol=1e-3)
    for name in ("keypoint_locations_int32", "keypoint_weights"):
        assert_array_equal(blobs[name].reshape(-1, 17)[ours], case[f"blob_{name}"].reshape(-1, 17)[theirs])
    assert_allclose(blobs["keypoint_loss_normalizer"], case["blob_keypoint_loss_normalizer"])
