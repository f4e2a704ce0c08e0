"""Annotations and pixels against arrays that Detectron produced."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from rcnn_cli.config.merge import build
from rcnn_cli.data.checks.boxes import for_training
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.formats.coco import read_coco
from rcnn_cli.data.loading.examples import SampleSpec, example_of
from rcnn_cli.data.loading.sampler import TrainingSampler
from rcnn_cli.data.loading.transforms import padded, resize_transform
from tests.support import Golden, batch_of, golden_names, needs_shared

pytestmark = needs_shared


def test_scales_and_sizes():
    case = Golden("image/scales")
    for row, (height, width, target, cap) in enumerate(case["height_width_target_max"]):
        to = resize_transform(np.array([width, height]), target, cap, "one_scale")
        assert_allclose(to.scale, case["im_scale"][row])
        assert_array_equal(to.size[::-1], case["resized_hw"][row])
        assert_array_equal(padded(to.size, 32)[::-1], case["padded32_hw"][row])
        assert_array_equal(padded(to.size, 128)[::-1], case["padded128_hw"][row])


@pytest.mark.parametrize("name", golden_names("image", "data_*"))
def test_pixels(name):
    case = Golden(name)
    config = case.config()
    images = [Image.fromarray(case[f"image_{id}"][..., ::-1]) for id in (1, 2)]
    samples = [SampleSpec(0, config.TRAIN.SCALES[0], config.TRAIN.MAX_SIZE, flip) for flip in case["flipped"]]
    transforms = [sample.transform(image.size, config) for image, sample in zip(images, samples)]
    batch = batch_of(config, [example_of(*both, config) for both in zip(images, transforms)])
    assert_allclose(batch.scales[:, 0], case["im_scales"], rtol=1e-6)
    assert_allclose(batch.pixels, case["data"], atol=5e-3)


@pytest.mark.parametrize("name", golden_names("roidb"))
def test_the_training_list(name, tmp_path):
    case = Golden(name)
    (tmp_path / "a.json").write_text(str(case["coco"]))
    config = build(case.settings, {"TRAIN.IMS_PER_BATCH": 1})
    dataset = for_training(read_coco(tmp_path / "a.json", Findings()), config, Findings())
    ids, names = (
        dataset.images.own_ids(),
        {each["id"]: each["name"] for each in json.loads(str(case["coco"]))["categories"]},
    )
    order = TrainingSampler(dataset.images.sizes, config)
    seen = [order(iteration).samples[0] for iteration in range(len(case["flipped"]))]
    assert sorted((ids[slot.image], slot.flipped) for slot in seen) == sorted(zip(case["image_ids"], case["flipped"]))
    for entry, (id, flipped) in enumerate(zip(case["image_ids"], case["flipped"])):
        objects = dataset.objects_of(ids.index(id))
        transform = SampleSpec(0, 600, 1000, flipped).transform(dataset.images.sizes[ids.index(id)], config)
        boxes = transform.boxes(dataset.images.corners(objects.boxes_xywh, objects.images))
        assert_allclose(boxes, case.boxes(f"entry{entry}_boxes"), atol=1e-3)
        classes = [names[id] for id in case["class_to_category_id"][case[f"entry{entry}_gt_classes"]]]
        assert [dataset.classes[label - 1] for label in objects.labels] == classes
        assert_array_equal(objects.is_crowd, case[f"entry{entry}_is_crowd"])
        assert_allclose(objects.areas, case[f"entry{entry}_seg_areas"], rtol=1e-6)
