"""Which images each training step is shown."""

import json
from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rcnn_cli.config.merge import build, fit_schedule
from rcnn_cli.data.loading.sampler import MAX_CANVASES, TrainingSampler
from rcnn_cli.data.loading.transforms import resize_transform
from tests.support import SHARED, needs_shared

RUNS = {
    "count": st.integers(1, 60),
    "group": st.integers(1, 4),
    "groups": st.integers(1, 3),
    "grouping": st.booleans(),
    "seed": st.integers(0, 99),
}


def run_of(epochs, count, group, groups, grouping, seed):
    """The images' sizes, the config, and the plan of each step."""
    sizes = np.random.default_rng(seed).integers(50, 900, (count, 2))
    settings = {"TRAIN.IMS_PER_BATCH": group, "NUM_GPUS": groups, "TRAIN.ASPECT_GROUPING": grouping, "RNG_SEED": seed}
    config = fit_schedule(build(settings | {"SOLVER.EPOCHS": epochs, "TRAIN.SCALES": (400, 600)}), count)
    return sizes, config, list(map(TrainingSampler(sizes, config), range(config.SOLVER.MAX_ITER)))


@given(epochs=st.integers(1, 4), **RUNS)
def test_every_image_is_shown_once_an_epoch_and_both_ways_in_two(epochs, **run):
    sizes, config, specs = run_of(epochs, **run)
    shown = Counter(sample.image for spec in specs for sample in spec.samples)
    assert min(shown[image] for image in range(len(sizes))) >= epochs
    assert max(shown.values()) - min(shown.values()) <= 1
    assert shown.total() < epochs * len(sizes) + config.batch_size
    assert epochs == 1 or len({(sample.image, sample.flipped) for spec in specs for sample in spec.samples}) == 2 * len(
        sizes
    )


@given(**RUNS)
def test_batches_are_whole_fit_their_canvas_and_can_be_made_again(**run):
    sizes, config, specs = run_of(3, **run)
    for spec in specs:
        assert len(spec.samples) == config.batch_size
        for sample in spec.samples:
            assert (
                resize_transform(sizes[sample.image], sample.short_side, 1000, "one_scale").size <= spec.canvas
            ).all()
    assert list(map(TrainingSampler(sizes, config), reversed(range(len(specs))))) == specs[::-1]


@given(**RUNS | {"grouping": st.just(True)})
def test_at_most_one_batch_of_an_epoch_mixes_tall_and_wide_images(**run):
    sizes, _, specs = run_of(1, **run)
    is_tall = sizes[:, 0] < sizes[:, 1]
    assert sum(len({is_tall[sample.image] for sample in spec.samples}) > 1 for spec in specs) <= 1


def test_half_of_the_first_epoch_is_mirrored_unless_flips_are_off():
    def flips(settings):
        order = TrainingSampler(np.full((400, 2), 100), build(settings))
        return sum(sample.flipped for iteration in range(200) for sample in order(iteration).samples)

    assert 160 < flips({}) < 240  # 200, give or take four deviations
    assert flips({"TRAIN.USE_FLIPPED": False}) == 0


@needs_shared
def test_under_a_tenth_of_cocos_training_pixels_are_padding():
    images = json.loads((SHARED / "data" / "coco-annotations" / "val2017_boxes.json").read_text())["images"]
    sizes, config = (
        np.array([(image["width"], image["height"]) for image in images]),
        build({"TRAIN.SCALES": (800,), "TRAIN.MAX_SIZE": 1333, "NUM_GPUS": 8}),
    )
    order, resized = TrainingSampler(sizes, config), resize_transform(sizes, 800, 1333, "one_scale").size
    specs = [order(iteration) for iteration in range(600)]
    used = sum(resized[sample.image].prod() for spec in specs for sample in spec.samples) / sum(
        16 * np.prod(spec.canvas) for spec in specs
    )
    print(f"{1 - used:.3f} padding")
    assert used > 0.9
    assert len({spec.canvas for spec in specs}) <= MAX_CANVASES + 3
