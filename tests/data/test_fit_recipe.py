"""Sizes, anchors and mirroring that follow the data."""

from pathlib import Path

import pytest

from rcnn_cli.config.merge import Request, build, settings_of
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.fit_recipe import with_fitted_recipe
from rcnn_cli.data.formats.coco import read_coco
from rcnn_cli.data.splits.assign import read_data
from rcnn_cli.weights.resolve_config import with_data
from tests.support import FAMILY, demo_config, small_coco, write_coco

FIT = {"FIT.OBJECT_SIDE": 30, "FIT.SCALES": (128, 640), "FIT.CROP": 160, "FIT.ANCHORS": True}


def fitted(sides, names=("cat",), **cli_overrides):
    """For a picture of 400x200 with objects of these widths and heights."""
    boxes = [[place, 0, *each] for place, each in enumerate(sides)]
    data = (str(write_coco(Path("data"), small_coco([boxes], (400, 200), names=names))),)
    settings = {"TRAIN.DATASETS": data, "TEST.DATASETS": data, "MODEL.NUM_CLASSES": -1}
    base = settings_of(demo_config({"TRAIN.MAX_SIZE": 2000, "TEST.MAX_SIZE": 2000}))
    del base["TRAIN.USE_FLIPPED"]
    request = Request((base, FIT), settings | cli_overrides)
    return with_data(request.build(), request, read_data(request.build(), Findings()).train)


@pytest.mark.parametrize(("side", "scale"), [(15, 384), (20, 288), (2, 640), (100, 128)])
def test_pictures_are_resized_until_the_small_objects_are_large_enough(side, scale):
    """200 * 30 / side, to the nearest 32 and within the limits."""
    config = fitted([(side, side)] * 3 + [(150, 150)] * 2)
    assert ((scale,), scale, 2000) == (config.TRAIN.SCALES, config.TEST.SCALE, config.TEST.MAX_SIZE)


def test_masks_take_the_largest_size_however_large_the_objects():
    config = demo_config(FIT, {"MODEL.MASK_ON": True})
    data = read_coco(write_coco(Path("data"), small_coco([[[0, 0, 100, 100]]], (400, 200))), Findings())
    assert with_fitted_recipe(config, data).TEST.SCALE == 640


def test_a_class_of_small_objects_counts_though_it_is_few():
    """One object in ten has a side of 15, and the others of 60."""
    names = [f"class {place}" for place in range(10)]
    config = fitted([(15, 15)] + [(60, 60)] * 9, names)
    assert (config.TEST.SCALE, config.FPN.RPN_ANCHOR_START_SIZE) == (384, 24)  # 29 is more than six strides


def test_retinanets_anchor_is_in_strides():
    retina = {name: value for name, value in FAMILY["retinanet"].items() if name != "RETINANET.ANCHOR_SCALE"}
    assert fitted([(10, 10)] * 4, **retina, **{"TEST.SCALE": 400}).RETINANET.ANCHOR_SCALE == 20 / 8


def test_the_crop_grows_to_hold_the_large_objects():
    assert fitted([(15, 15)] * 4).AUGMENT.CROP == 160
    assert fitted([(15, 15)] * 4 + [(100, 20)] * 2).AUGMENT.CROP == 256  # 100 * 384 / 200 * 1.25 is 240


def test_anchors_take_the_objects_size_and_shapes():
    fpn = fitted([(5, 20)] * 6, **{"TEST.SCALE": 400}).FPN
    assert (fpn.RPN_ANCHOR_START_SIZE, fpn.RPN_ASPECT_RATIOS) == (20, (2.67, 4, 6))
    turned = fitted([(5, 20)] * 6, **{"AUGMENT.QUARTER_TURNS": True}).FPN.RPN_ASPECT_RATIOS
    assert turned == (0.25, 1, 4)


def test_what_the_user_sets_stands_and_one_scale_serves_for_both():
    given = {"TRAIN.SCALES": (200, 224), "AUGMENT.CROP": 0, "FPN.RPN_ASPECT_RATIOS": (1,)}
    config = fitted([(15, 15)] * 4, **given)
    assert (config.TRAIN.SCALES, config.TEST.SCALE) == ((200, 224), 224)
    assert (config.AUGMENT.CROP, config.FPN.RPN_ASPECT_RATIOS) == (0, (1,))
    assert fitted([(15, 15)] * 4, **{"TEST.SCALE": 96}).TRAIN.SCALES == (96,)


def test_the_saved_config_has_the_choices_and_no_longer_asks_for_them():
    config = fitted([(15, 15)] * 4)
    assert (config.FIT.OBJECT_SIDE, config.FIT.CROP, config.FIT.ANCHORS) == (0, 0, False)
    assert build(settings_of(config)) == config


@pytest.mark.parametrize(
    ("names", "given", "is_mirrored"),
    [
        (("TurnLeft", "turnright"), {}, False),
        (("left hand", "right foot"), {}, True),
        (("left", "right"), {"TRAIN.USE_FLIPPED": True}, True),
    ],
)
def test_classes_that_a_mirror_would_swap_turn_it_off_unless_it_was_asked_for(names, given, is_mirrored):
    assert fitted([(15, 15)] * 2, names, **given).TRAIN.USE_FLIPPED is is_mirrored
