"""Tiles: where they lie, how their detections merge, and training on them."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as rle_ops

from rcnn_cli import load
from rcnn_cli.config.merge import Request, build
from rcnn_cli.config.parse import read_layers
from rcnn_cli.data.fit_config import fitted_to
from rcnn_cli.data.loading import examples
from rcnn_cli.data.loading.augment import augmented_example
from rcnn_cli.data.loading.regions import with_decoded_copies
from rcnn_cli.data.loading.sampler import TrainingSampler
from rcnn_cli.inference.results import Patch
from rcnn_cli.inference.tiles import merged, placed, tiles_of
from rcnn_cli.structures import ImageDetections
from tests import scenes
from tests.support import demo_config, seeds, small_coco, write_coco

CONFIG = demo_config({"TILE": 100})


@given(st.integers(1, 900), st.integers(32, 200))
def test_tiles_of_one_size_cover_the_picture_and_overlap_by_a_fifth(width, side):
    starts, _, ends, _ = np.array([tile.box for tile in tiles_of(width, 20, side)]).T
    assert (starts[0], ends[-1], set(ends - starts)) == (0, width, {min(side, width)})
    assert (ends[:-1] - starts[1:] >= side / 5 - 1).all()
    assert (len(starts) - 1) * 0.8 * side + 0.2 * side < max(width, side)


def seen(boxes, region, rng):
    """What a good detector would find in `region`: each disc's visible part, with its mask and its two ends."""
    cut = boxes.clip(np.tile(region[:2], 2), np.tile(region[2:], 2))
    whole, cut = (each[(cut[:, 2:] - cut[:, :2]).min(1) > 2] for each in (boxes, cut))
    at = cut[:, :2, None] + (cut[:, 2:] - cut[:, :2])[..., None] * (np.arange(28) + 0.5) / 28
    at = (at - whole[:, :2, None]) / (whole[:, 2:] - whole[:, :2])[..., None] * 2 - 1
    masks = (at[:, 0, None] ** 2 + at[:, 1, :, None] ** 2 < 1).astype("f")
    ends = np.stack([0.8 * whole[:, :2] + 0.2 * whole[:, 2:], 0.2 * whole[:, :2] + 0.8 * whole[:, 2:]], 1)
    shows = ((ends >= region[:2]) & (ends <= region[2:])).all(2, keepdims=True)
    points = np.dstack([np.where(shows, ends - region[:2], 0), shows])
    boxes = cut - np.tile(region[:2], 2) + rng.uniform(-0.4, 0.4, cut.shape)
    found = ImageDetections(
        boxes, rng.uniform(0.6, 1, len(cut)), np.ones(len(cut), int), 1.0, {"masks": masks, "keypoints": points}
    )
    return placed(found, region[:2])


@given(seeds)
def test_each_object_counts_once_wherever_the_seams_fall(seed):
    rng = np.random.default_rng(seed)
    cells = np.stack(np.meshgrid(range(5), range(4)), -1).reshape(-1, 2) * 70
    sides = rng.uniform(8, 49, (len(cells), 2))
    corners = cells + rng.random(sides.shape) * (69 - sides)
    boxes = np.vstack([np.hstack([corners, corners + sides]), [20, 290, 330, 420]])  # the last is larger than a tile
    tiles, picture = tiles_of(350 + seed % 40, 430, 100), np.array([0, 0, 400, 430])
    found = merged(tiles, [seen(boxes, tile.box, rng) for tile in tiles], seen(boxes, picture, rng), CONFIG)
    which = np.abs(boxes[:, None] - found.boxes).max(2).argmin(1)
    assert len(found.boxes) == len(boxes)
    assert found.boxes[which] == pytest.approx(boxes, abs=3)
    expected = seen(boxes, picture, rng).extras
    assert found.extras["keypoints"][which] == pytest.approx(expected["keypoints"], abs=1e-3)
    assert np.abs(found.extras["masks"][which] - expected["masks"]).mean((1, 2)).max() < 0.15


def one(box, label=1, **extras):
    return ImageDetections(np.array([box], "f"), np.array([0.9]), np.array([label]), 0.9, extras)


def test_what_is_found_in_a_shrunken_part_is_enlarged_and_then_moved():
    found = placed(one([1, 2, 3, 4], keypoints=np.array([[[2, 3, 0.5]]])), (10, 20), factor=4)
    assert (found.boxes.tolist(), found.extras["keypoints"].tolist()) == ([[14, 28, 22, 36]], [[[18, 32, 0.5]]])


@pytest.mark.parametrize(("across_classes", "count"), [(False, 2), (True, 1)])
def test_two_tiles_that_name_one_box_differently_both_count_unless_nms_crosses_classes(across_classes, count):
    config, box = demo_config({"TILE": 100, "TEST.CLASS_AGNOSTIC_NMS": across_classes}), [85, 40, 95, 50]
    found = merged(tiles_of(180, 100, 100), [one(box, 1), one(box, 2)], one(box).select(slice(0)), config)
    assert len(found.boxes) == count


@given(seeds)
def test_a_patchs_run_lengths_are_those_of_the_whole_mask(seed):
    rng = np.random.default_rng(seed)
    whole, (left, top) = np.zeros((4, 5), np.uint8), rng.integers(2, size=2)
    whole[top:, left:] = rng.random((4 - top, 5 - left)) < rng.random()
    expected = rle_ops.encode(np.asfortranarray(whole))["counts"].decode()
    assert Patch(left, top, whole[top:, left:] > 0).run_lengths(5, 4) == expected


def test_a_mosaic_scores_as_its_pictures_do_and_is_not_shrunk_in_silence(rcnn, demo_run, shapes):
    coco, mosaic = scenes.load(shapes / "train.json"), Image.new("RGB", (4 * 160, 3 * 128))
    coco["images"], coco["annotations"] = (
        coco["images"][:12],
        [it for it in coco["annotations"] if it["image_id"] <= 12],
    )
    singly = rcnn("eval", demo_run, "--data", scenes.save("few.json", coco), "--images", shapes / "images", "--json")
    corners = {image["id"]: (160 * (place % 4), 128 * (place // 4)) for place, image in enumerate(coco["images"])}
    for image in coco["images"]:
        mosaic.paste(Image.open(shapes / "images" / image["file_name"]), corners[image["id"]])
    for row in coco["annotations"]:
        row |= {"bbox": np.add(row["bbox"], [*corners[row["image_id"]], 0, 0]).tolist(), "image_id": 1}
    coco["images"] = [{"id": 1, "file_name": "all.png", "width": 640, "height": 384}]
    file = write_coco(Path("mosaic"), coco, pictures={1: np.array(mosaic)})
    shrunk, tiled = (rcnn("eval", demo_run, "--data", file, "--json", "--tile", tile) for tile in (0, 160))
    assert shrunk.json["bbox"]["AP"] < 0.3
    assert tiled.json["bbox"]["AP"] == pytest.approx(singly.json["bbox"]["AP"], abs=0.05)
    assert "give --tile 160" in shrunk.err
    assert "give --tile 160" in rcnn("predict", demo_run, "mosaic/images").err


@pytest.fixture
def specks():
    """Two large pictures with a few white objects of 12 pixels."""
    rng = np.random.default_rng(0)
    boxes = np.dstack([rng.integers(0, 1180, (2, 6, 2)), np.full((2, 6, 2), 12)])
    pictures = {id: np.full((1200, 1600, 3), id, np.uint8) for id in (1, 2)}
    for picture, some in zip(pictures.values(), boxes):
        for x, y, side, _ in some:
            picture[y : y + side, x : x + side] = 255
    return write_coco(Path("specks"), small_coco(boxes, (1600, 1200)), pictures=pictures)


def test_a_recipe_turns_to_tiles_unless_told_not_to_and_decodes_each_picture_once(specks, monkeypatch):
    train = scenes.read(specks, val=specks)[0].train
    config, told = (
        fitted_to(train, build(*read_layers("finetune_small"), it), Request((), {})) for it in ({}, {"TILE": 0})
    )
    assert (config.TILE, config.TEST.SCALE, told.TILE) == (640, 640, 0)
    samples = [TrainingSampler(train.images.sizes, config)(step).samples[0] for step in range(6)]
    assert sorted(sample.image for sample in samples) == [0, 0, 0, 1, 1, 1]
    plain, decoded, decode = (
        [augmented_example(examples.training_example, train, it, config) for it in samples],
        [],
        examples.decode,
    )
    monkeypatch.setattr(examples, "decode", lambda *given: decoded.append(given[1]) or decode(*given))
    with with_decoded_copies(train, Path("copies")) as dataset:
        for sample, expected in zip(samples, plain):
            example = augmented_example(examples.training_example, dataset, sample, config)
            assert np.array_equal(example.pixels, expected.pixels)
            for x1, y1, x2, y2 in example.gt_boxes.round().astype(int):
                assert (max(x2 - x1, y2 - y1) <= 16, example.pixels[y1:y2, x1:x2].mean() > 170) == (True, True)
    assert (sorted(decoded), Path("copies").exists()) == ([0, 1], False)
    assert sum(len(example.gt_boxes) for example in plain) > 12


def test_a_model_remembers_its_tiles(rcnn, specks):
    arguments = [*scenes.BRIEF, "--data", specks, "--val", specks, "TEST.RPN_POST_NMS_TOP_N=5"]
    assert "Add --tile 128" in rcnn(*arguments).err
    rcnn(*arguments, "--tile", 700, "-o", "run")
    remembered, without = (
        load("run", "cpu", overrides=it).predict("specks/images/p1.png")[0] for it in ({}, {"TILE": 0})
    )
    assert len(remembered) > len(without)
    assert not Path("run/.decoded").exists()


def test_a_piece_gives_way_to_the_whole_object_even_if_it_scores_more():
    rng, box, tiles = np.random.default_rng(0), np.array([[10.0, 10, 125, 90]]), tiles_of(180, 100, 100)
    by_tile = [seen(box, tiles[0].box, rng)._replace(scores=np.array([0.9])), seen(box[:0], tiles[1].box, rng)]
    whole = seen(box, np.array([0, 0, 180, 100]), rng)._replace(scores=np.array([0.7]))
    assert merged(tiles, by_tile, whole, CONFIG).boxes == pytest.approx(box, abs=0.5)
