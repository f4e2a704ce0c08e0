"""A user's augmentation function: what it is given, and what becomes of what it returns."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.loading.examples import SampleSpec, training_example
from rcnn_cli.data.loading.own_augment import own_example
from rcnn_cli.data.read import read_training_files
from rcnn_cli.messages import RunError
from tests.support import demo_config, small_coco, write_coco

SPEC = SampleSpec(0, 80, 100)


@pytest.fixture
def data():
    """An image of 100x80, with a triangle whose foot is on the left, and an object with no mask."""
    coco = small_coco([[[10, 10, 30, 20], [70, 50, 20, 20]]])
    coco["annotations"][0]["segmentation"] = [[10, 10, 40, 10, 10, 30]]
    config = demo_config({"MODEL.MASK_ON": True, "TRAIN.DATASETS": (str(write_coco(Path("data"), coco)),)})
    return read_training_files(config, Findings()), config


def example_after(change, data, spec=SPEC):
    return own_example(lambda sample, rng: change(sample) or sample, data[0], spec, data[1])


@pytest.mark.parametrize("flipped", [False, True])
def test_doing_nothing_gives_the_usual_example(flipped, data):
    spec = SPEC._replace(flipped=flipped)
    ours, usual = example_after(lambda _: None, data, spec), training_example(data[0], spec, data[1])
    assert all(
        np.array_equal(getattr(ours, name), getattr(usual, name)) for name in ("pixels", "gt_boxes", "gt_labels")
    )
    assert_allclose(ours.gt_extents, usual.gt_extents, atol=1)
    assert ((ours.gt_masks > 127) == (usual.gt_masks > 127)).mean() > 0.97


def test_a_crop_cuts_the_boxes_and_drops_what_has_left_with_its_extras(data):
    def crop(sample):
        sample.image, sample.masks = sample.image[:40, 20:70], sample.masks[:, :40, 20:70]
        sample.boxes -= [20, 0, 20, 0]
        sample.extras["number"] = [5, 6]

    example = example_after(crop, data)
    assert (example.gt_boxes.tolist(), example.extras["number"].tolist()) == ([[0, 10, 20, 30]], [5])
    assert (len(example.gt_masks), example.transform.size.tolist()) == (1, [100, 80])


def test_an_image_that_is_turned_fits_the_room_that_was_planned(data):
    def turn(sample):
        sample.image, sample.masks = sample.image.swapaxes(0, 1), sample.masks.swapaxes(1, 2)
        sample.boxes = sample.boxes[:, [1, 0, 3, 2]]

    transform = example_after(turn, data).transform
    assert (transform.size.tolist(), transform.scale.tolist()) == ([64, 80], [0.8, 0.8])


def test_the_draws_follow_the_samples_seed(data):
    draws = []
    for seed in (1, 2, 1):
        own_example(
            lambda sample, rng: draws.append(rng.random()) or sample, data[0], SPEC._replace(seed=seed), data[1]
        )
    assert draws[0] == draws[2] != draws[1]


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("image", np.zeros((80, 100, 3)), "must be uint8"),
        ("image", np.zeros((40, 100, 3), np.uint8), r"`masks` must be \[2, 40, 100\]"),
        ("boxes", [[40, 10, 10, 30]] * 2, "x1 <= x2"),
        ("labels", [1], "for each box"),
        ("labels", [0, 1], "from 1 to 3"),
        ("extras", {"one": [1]}, "a row of numbers for each box"),
    ],
)
def test_what_does_not_fit_together_is_refused_with_the_images_name(name, value, said, data):
    with pytest.raises(RunError, match=rf"(?s)failed on p1\.png.*{said}"):
        example_after(lambda sample: setattr(sample, name, value), data)


def test_the_global_generators_follow_it_too_and_are_put_back(data):
    def draw(*_):
        return [torch.rand(()).item(), np.random.random(), random.random()]  # noqa: NPY002

    def state():
        return torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate()  # noqa: NPY002

    draws = []
    for seed in (1, 2, 1):
        draw()
        before = state()
        example_after(lambda _: draws.append(draw()), data, SPEC._replace(seed=seed))
        assert state() == before
    assert draws[0] == draws[2]
    assert all(map(float.__ne__, draws[0], draws[1]))
