"""The one batcher of all inference."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rcnn_cli.inference.batching import batches_by_canvas
from tests.support import demo_config

CONFIG = demo_config()
sides = st.integers(1, 100)


@given(st.lists(st.tuples(sides, sides), max_size=80), st.integers(0, 50_000), st.integers(1, 20))
def test_each_image_is_in_one_batch_of_its_own_canvas_and_few_wait(sizes, most_pixels, most_waiting):
    taken, seen = [], []
    images = (taken.append(place) or (place, np.array(size)) for place, size in enumerate(sizes))
    for (width, height), batch in batches_by_canvas(images, CONFIG, most_pixels, most_waiting):
        assert all(0 <= width - sizes[place][0] < 32 > height - sizes[place][1] >= 0 for place in batch)
        assert len(batch) == 1 or len(batch) * width * height <= most_pixels
        assert len(taken) - len(seen) <= most_waiting + 1
        seen += batch
    assert sorted(seen) == list(range(len(sizes)))
