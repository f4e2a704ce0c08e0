"""The AUGMENT section. Objects are painted in colours of their own, so the pixels say where each one has gone."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rcnn_cli.config.merge import updated
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.loading.augment import augmented_example
from rcnn_cli.data.loading.examples import SampleSpec, training_example
from rcnn_cli.data.loading.sampler import TrainingSampler
from rcnn_cli.data.splits.assign import read_data
from rcnn_cli.ops.masks import crop_masks
from tests.support import demo_config, seeds, small_coco, words, write_coco

BOXES = [[10, 8, 40, 30], [70, 50, 44, 24]]  # a red object and a green one, on black
EVERYTHING = {"AUGMENT.ZOOM": (0.5, 2.0), "AUGMENT.QUARTER_TURNS": True, "AUGMENT.MOSAIC": 0.5}


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    """A config and its data set. Each box is painted at half strength, and its mask, a triangle, at full strength."""
    folder = tmp_path_factory.mktemp("painted")
    coco = small_coco([BOXES], (128, 96), names=("green", "red"))
    picture = np.zeros((96, 128, 3), np.uint8)
    for channel, (annotation, (x, y, width, height)) in enumerate(zip(coco["annotations"], BOXES)):
        annotation["segmentation"] = [[x, y, x + width, y, x, y + height]]
        rows, columns = np.mgrid[:height, :width] + 0.5
        picture[y : y + height, x : x + width, channel] = np.where(rows / height + columns / width < 1, 255, 128)
    data = (str(write_coco(folder, coco, pictures={1: picture})),)
    (folder / "proposals.pkl").write_bytes(pickle.dumps({"ids": [1], "boxes": [np.array([[10, 8, 49, 37]], "f")]}))
    settings = {"TRAIN.DATASETS": data, "TEST.DATASETS": data, "MODEL.MASK_ON": True, "MODEL.NUM_CLASSES": 3}
    files = dict.fromkeys(("TRAIN.PROPOSAL_FILES", "TEST.PROPOSAL_FILES"), (str(folder / "proposals.pkl"),))
    config = demo_config(settings, files, {"MODEL.FASTER_RCNN": False})
    return config, read_data(config, Findings()).train


def example_with(painted, settings, seed, scale=96, flipped=False):
    config, dataset = painted
    sample = SampleSpec(0, scale, 1000, flipped, seed)
    return augmented_example(training_example, dataset, sample, updated(config, settings))


@given(seeds, st.sampled_from([0, 64]), st.sampled_from([96, 150]), st.booleans())
def test_boxes_masks_and_proposals_stay_on_their_objects(painted, seed, crop, scale, flipped):
    example = example_with(painted, EVERYTHING | {"AUGMENT.CROP": crop}, seed, scale, flipped)
    assert example.pixels.shape[1::-1] == tuple(example.transform.size)
    for row, (box, label) in enumerate(zip(example.gt_boxes, example.gt_labels)):
        channel = torch.from_numpy(example.pixels[..., 2 - label])
        left, top, right, bottom = box.round().astype(int)
        assert (channel[top + 1 : bottom - 1, left + 1 : right - 1] > 100).all()
        fields = (example.gt_masks, example.gt_extents, np.array([row]), box[None])
        mask = crop_masks(*(torch.from_numpy(each.copy())[None] for each in fields), side=8)[0, 0]
        x, y = (torch.linspace(*box[axis::2], 17)[1::2].long() for axis in (0, 1))
        assert (mask != (channel[y[:, None], x] > 192)).sum() <= 8  # the cells that the slanted edge crosses
    assert example.proposals == pytest.approx(example.gt_boxes[example.gt_labels == 2], abs=1e-3)


@given(seeds)
def test_a_box_reaches_to_the_ends_of_its_paint_and_a_sliver_is_no_object(painted, seed):
    example = example_with(painted, {"AUGMENT.CROP": 56, "AUGMENT.QUARTER_TURNS": True}, seed)
    for channel, (_, _, width, height) in enumerate(BOXES):
        rows, columns = np.nonzero(example.pixels[..., channel])
        shows = len(rows) > width * height / 4
        expected = [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]] if shows else []
        assert example.gt_boxes[example.gt_labels == 2 - channel].tolist() == expected


def test_most_crops_hold_a_whole_object(painted):
    crops = [example_with(painted, {"AUGMENT.CROP": 48}, seed).gt_boxes for seed in range(40)]
    whole = [any((box[2:] - box[:2]).tolist() in ([40, 30], [44, 24]) for box in boxes) for boxes in crops]
    assert sum(whole) >= 32


@pytest.mark.parametrize(("key", "poses"), [("VERTICAL_FLIPS", 4), ("QUARTER_TURNS", 8)])
def test_with_mirroring_every_pose_turns_up(painted, key, poses):
    settings = {f"AUGMENT.{key}": True}
    examples = [example_with(painted, settings, seed, flipped=bool(seed % 2)) for seed in range(48)]

    def pose(example):
        """Which corner of the red or green box its triangle fills, and whether the box lies or stands."""
        left, top, right, bottom = max(example.gt_boxes.astype(int), key=lambda box: np.prod(box[2:] - box[:2]))
        rows, columns = np.nonzero(example.pixels[top:bottom, left:right].max(2) == 255)
        return rows.mean() < (bottom - top) / 2, columns.mean() < (right - left) / 2, right - left > bottom - top

    assert len(set(map(pose, examples))) == poses


def test_colour_changes_the_pixels_alone_and_the_seed_decides_all(painted):
    plain = example_with(painted, {}, 1)
    first, again, other = (example_with(painted, {"AUGMENT.COLOUR": 0.5}, seed) for seed in (1, 1, 2))
    assert first.gt_boxes.tolist() == plain.gt_boxes.tolist()
    assert [np.array_equal(first.pixels, each.pixels) for each in (again, other, plain)] == [True, False, False]
    assert [first.pixels[y + 2, x + 2].argmax() for x, y, _, _ in BOXES] == [0, 1]  # red is still red


@given(st.integers(0, 50), st.sampled_from([0, 40, 110, 500]))
def test_an_example_fits_the_canvas_that_was_chosen_for_it(painted, iteration, crop):
    config, dataset = updated(painted[0], EVERYTHING | {"AUGMENT.CROP": crop}), painted[1]
    spec = TrainingSampler(dataset.images.sizes, config)(iteration)
    assert max(spec.canvas) < (crop or 160) + 32
    for sample in spec.samples:
        assert (augmented_example(training_example, dataset, sample, config).transform.size <= spec.canvas).all()


def test_dump_blobs_shows_the_augmented_batch(rcnn, shapes):
    settings = EVERYTHING | {"AUGMENT.CROP": 64}
    rcnn("dump-blobs", "--cfg", "demo", "--data", shapes, "-o", "out", *words(settings))
    assert np.load("out/blobs.npz")["data"].shape == (4, 3, 64, 64)
