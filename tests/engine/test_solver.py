import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rcnn_cli.config.merge import build
from rcnn_cli.messages import RunError
from rcnn_cli.model.build import build_detector
from rcnn_cli.model.layers import Conv
from rcnn_cli.runtime.device import Runtime
from rcnn_cli.runtime.distributed import ProcessGroup
from rcnn_cli.training.flat_parameters import FlatParameters
from rcnn_cli.training.lr_schedule import learning_rate
from rcnn_cli.training.optimizer import OPTIMIZERS
from rcnn_cli.training.step import Step
from tests.support import CPU, Golden, demo_config, golden_names, needs_shared, random_batch

SCHEDULE = {
    "SOLVER.LR_POLICY": "steps_with_decay",
    "SOLVER.STEPS": (0, 25),
    "SOLVER.BASE_LR": 0.1,
    "SOLVER.WARM_UP_ITERS": 20,
    "SOLVER.WEIGHT_DECAY": 0.05,
}


@needs_shared
@pytest.mark.parametrize("name", golden_names("lr"))
def test_learning_rates_are_detectrons(name):
    case = Golden(name)
    solver = case.config().SOLVER
    np.testing.assert_allclose(
        [learning_rate(int(iteration), solver) for iteration in case["iters"]], case["lr"], rtol=1e-5, atol=1e-12
    )


def solve(config, model, steps):
    """Yields each step's gradients, once it has been taken."""
    parameters = FlatParameters(model)
    solver = OPTIMIZERS[config.SOLVER.OPTIMIZER](parameters, config)
    for iteration in range(steps):
        solver.update(torch.full_like(parameters.flat, torch.nan), torch.tensor(False), iteration)  # must do nothing
        gradient = torch.randn_like(parameters.flat)
        solver.update(gradient.clone(), torch.tensor(True), iteration)
        yield iteration, parameters.views(gradient)


def test_the_update_is_detectrons_through_warm_up_and_a_drop():
    config = build(SCHEDULE, {"GROUP_NORM.NUM_GROUPS": 2})
    model = torch.nn.Sequential(Conv(2, 4, 3, config.GROUP_NORM), Conv(4, 3, 1))
    weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    velocities = dict.fromkeys(weights, 0)
    for iteration, gradients in solve(config, model, 30):
        rate = 0.1 * min(1, 1 / 3 + 2 / 3 * iteration / 20) * (0.1 if iteration >= 25 else 1)
        for name, gradient in gradients.items():
            gradient = 2 * gradient if "bias" in name else gradient + (0 if "norm" in name else 0.05) * weights[name]
            velocities[name] = 0.9 * velocities[name] * (0.1 if iteration == 25 else 1) + rate * gradient
            weights[name] = weights[name] - velocities[name]
    assert_close({name: weight.data for name, weight in model.named_parameters()}, weights, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "theirs", "options"), [("sgd", torch.optim.SGD, {"momentum": 0.9}), ("adamw", torch.optim.AdamW, {})]
)
def test_under_other_conventions_it_is_pytorchs(name, theirs, options):
    config, model = (
        build(SCHEDULE, {"MODEL.CONVENTIONS": "torchvision", "SOLVER.OPTIMIZER": name}),
        torch.nn.Sequential(Conv(2, 4, 3)),
    )
    weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    optimiser = theirs(weights.values(), weight_decay=0.05, **options)
    for iteration, gradients in solve(config, model, 30):
        optimiser.param_groups[0]["lr"] = learning_rate(iteration, config.SOLVER)
        for name, weight in weights.items():
            weight.grad = gradients[name]
        optimiser.step()
    assert_close({name: weight.data for name, weight in model.named_parameters()}, weights, atol=1e-4, rtol=1e-4)


def step_with_room_for(images, groups_per_microbatch):
    config = demo_config({"NUM_GPUS": 4, "TRAIN.IMS_PER_BATCH": 1})
    model = build_detector(config)
    losses = model.losses

    def short_of_memory(batch):
        if len(batch.pixels) > images:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return losses(batch)

    model.losses, step = short_of_memory, Step(model, Runtime(CPU), ProcessGroup())
    step.groups_per_microbatch = groups_per_microbatch
    return step, step.outcome(step(random_batch(config, 4), 0))


def test_a_batch_that_does_not_fit_runs_in_parts_to_the_same_result():
    (whole, expected), (parts, outcome) = step_with_room_for(4, 4), step_with_room_for(1, 4)
    assert (whole.groups_per_microbatch, parts.groups_per_microbatch) == (4, 1)
    assert outcome.losses == pytest.approx(expected.losses, rel=1e-4)
    assert (parts.gradient - whole.gradient).norm() < 1e-3 * whole.gradient.norm()


def test_a_loss_term_of_any_name_is_learnt_from_and_reported():
    config = demo_config()
    model = build_detector(config)
    weight = next(model.parameters())
    model.losses = lambda _: {"novel": 3 * weight.sum()}
    step, expected = Step(model, Runtime(CPU), ProcessGroup()), 3 * weight.sum().item()
    outcome = step.outcome(step(random_batch(config), 0))
    assert outcome.losses == pytest.approx({"novel": expected})
    assert outcome.gradient_norm == pytest.approx(3 * weight.numel() ** 0.5)


def test_a_group_that_does_not_fit_names_the_keys_to_lower():
    with pytest.raises(RunError, match=r"TRAIN\.IMS_PER_BATCH.*TRAIN\.SCALES"):
        step_with_room_for(0, 4)


def test_in_fp16_an_overflow_skips_the_step_and_lowers_the_loss_scale():
    config = demo_config({"TRAIN.SCALES": (64,)})
    step, batch = (
        Step(build_detector(config), Runtime(CPU, "fp16"), ProcessGroup()),
        random_batch(config, dtype=torch.float16),
    )
    before, reference = step.parameters.flat.clone(), Step(build_detector(config), Runtime(CPU), ProcessGroup())
    step.loss_scale.fill_(2.0**40)
    step(batch, 0)
    assert step.parameters.flat.equal(before)
    assert step.loss_scale == 65536
    step.loss_scale.fill_(256)
    norm = step.outcome(step(batch, 1)).gradient_norm
    assert norm == pytest.approx(reference.outcome(reference(random_batch(config), 1)).gradient_norm, rel=0.2)
    assert not step.parameters.flat.equal(before)
