"""A call from someone's program changes nothing in its process."""

from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from rcnn_cli import load
from rcnn_cli.runtime import process_state
from tests.scenes import scene
from tests.untrained import untrained


@pytest.mark.parametrize("mode", [partial(torch.autocast, "cpu"), torch.inference_mode, partial(torch.device, "meta")])
def test_a_host_programs_modes_change_no_prediction(mode):
    weights, image = untrained("mask"), np.asarray(scene("any"))
    [expected] = load(weights, "cpu").predict(image, 0)
    with mode():
        detector = load(weights, "cpu")
        [found] = detector.predict(image, 0)
        assert_array_equal(found.masks, expected.masks)
    for each in (found, *detector.predict(image, 0)):
        assert_array_equal(each.boxes, expected.boxes)
    assert expected.masks.any()


def test_only_a_command_changes_how_its_process_allocates(monkeypatch, rcnn, shapes):
    monkeypatch.setattr(process_state, "_keep_freed_memory", changed := Mock())
    load(untrained(), "cpu").predict(np.zeros((32, 32, 3), np.uint8))
    assert not changed.called
    rcnn("predict", untrained(), next(shapes.rglob("*.jpg")), "--device", "cpu")
    assert changed.called
