"""Averaged weights."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from rcnn_cli.model.build import build_detector
from rcnn_cli.runtime.device import Runtime
from rcnn_cli.runtime.distributed import ProcessGroup
from rcnn_cli.training.step import Step
from rcnn_cli.weights.read import read_weights
from tests.support import CPU, demo_config, random_batch, words


def test_the_average_by_hand_and_the_trained_weights_come_back():
    config = demo_config({"SOLVER.EMA_DECAY": 0.1, "SOLVER.WARM_UP_ITERS": 0})
    step, seen = Step(build_detector(config), Runtime(CPU), ProcessGroup()), []
    weight = step.model.rpn.conv.weight
    for iteration in range(3):
        step(random_batch(config), iteration)
        seen.append(weight.detach().clone())
    with step.average.in_the_model():  # the decay is 0, then 1/11, and then its cap
        assert_close(weight.detach(), 0.1 * (seen[0] + 10 * seen[1]) / 11 + 0.9 * seen[2], atol=1e-7, rtol=0)
    assert torch.equal(weight, seen[2])


def test_a_run_keeps_the_average_and_resumes_to_the_same_bits_with_all_that_the_recipes_use(rcnn, quick):
    settings = {
        "SOLVER.LR_POLICY": "step",
        "SOLVER.WARM_UP_ITERS": 0,
        "SOLVER.OPTIMIZER": "muon",
        "SOLVER.BASE_LR": 0.001,
        "SOLVER.EMA_DECAY": 0.99,
        "SOLVER.LAYER_DECAY": 0.8,
        "FAST_RCNN.CASCADE_IOUS": (0.6,),
        "AUGMENT.MOSAIC": 0.5,
        "AUGMENT.ZOOM": (0.7, 1.4),
        "AUGMENT.COLOUR": 0.5,
    }
    for folder, length in (("unbroken", 4), ("resumed", 2), ("resumed", 4)):
        rcnn(*quick, *words(settings), "-o", folder, "SOLVER.MAX_ITER", length)
    unbroken, resumed = (load_file(Path(run, "model_final.safetensors")) for run in ("unbroken", "resumed"))
    assert_close(unbroken, resumed, atol=0, rtol=0)
    snapshot = max(Path("unbroken/snapshots").iterdir())
    assert_close(read_weights(str(snapshot)).tensors, unbroken, atol=0, rtol=0)
    assert not torch.equal(load_file(snapshot)["model.rpn.conv.weight"], unbroken["rpn.conv.weight"])
