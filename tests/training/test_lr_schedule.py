"""The length of a run, and its learning rate at each step."""

import math

import numpy as np
import pytest

from rcnn_cli.config.merge import build, fit_schedule
from rcnn_cli.config.parse import read_layers
from rcnn_cli.training.lr_schedule import learning_rate
from tests.support import (
    Golden,
    golden_names,
    needs_shared,
)


@pytest.mark.parametrize(
    ("images", "cli_overrides", "length"),
    [(20, {}, 400), (100_000, {}, 200_000), (20, {"SOLVER.EPOCHS": 2}, 5), (20, {"SOLVER.MAX_ITER": 7}, 7)],
)
def test_the_length_follows_the_data_above_a_floor_that_yields_to_the_user(images, cli_overrides, length):
    solver = fit_schedule(build(*read_layers("finetune_resnet"), cli_overrides), images).SOLVER
    assert (length, math.ceil(length / 10)) == (solver.MAX_ITER, solver.WARM_UP_ITERS)


def test_the_rate_warms_up_holds_and_falls_to_nothing():
    solver = fit_schedule(build(*read_layers("finetune_resnet"), {"SOLVER.MAX_ITER": 100}), 1).SOLVER
    shares = [learning_rate(iteration, solver) / solver.BASE_LR for iteration in (0, 10, 40, 70, 99)]
    assert shares == pytest.approx([0.01, 1, 1, 0.5, 1 / 60])


@needs_shared
@pytest.mark.parametrize("name", golden_names("lr"))
def test_learning_rates_are_detectrons(name):
    case = Golden(name)
    solver = case.config().SOLVER
    np.testing.assert_allclose(
        [learning_rate(int(iteration), solver) for iteration in case["iters"]], case["lr"], rtol=1e-5, atol=1e-12
    )
