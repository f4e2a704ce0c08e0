"""The update of the weights."""

import pytest
import torch
from torch.testing import assert_close

from rcnn_cli import RpnOnly
from rcnn_cli.config.merge import build
from rcnn_cli.model.backbone.interface import Backbone
from rcnn_cli.model.build import build_detector
from rcnn_cli.model.layers import Conv
from rcnn_cli.runtime.device import Runtime
from rcnn_cli.runtime.distributed import ProcessGroup
from rcnn_cli.training.lr_schedule import learning_rate
from rcnn_cli.training.optimizer import OPTIMIZERS, orthogonalised
from rcnn_cli.training.step import Step
from tests.support import CPU, demo_config, random_batch


def test_the_gradient_is_clipped_and_the_body_learns_more_slowly():
    def moves(settings):
        config = demo_config({"SOLVER.WEIGHT_DECAY": 0.0, "SOLVER.BASE_LR": 100.0}, settings)
        step = Step(build_detector(config), Runtime(CPU), ProcessGroup())
        before = step.parameters.flat.clone()
        norm = step.outcome(step(random_batch(config), 0)).gradient_norm
        return norm, step.parameters.views(step.parameters.flat - before)

    norm, whole = moves({"SOLVER.CLIP_NORM": 1000.0})
    same_norm, reduced = moves({"SOLVER.CLIP_NORM": norm / 2, "SOLVER.BODY_LR_FACTOR": 0.25})
    assert same_norm == norm
    for name, share in (
        ("body.res3.0.convs.0.weight", 1 / 8),
        ("body.res3.0.convs.0.norm.weight", 1 / 8),
        ("body.res3.0.convs.0.norm.bias", 1 / 8),
        ("fpn.output.p2.weight", 1 / 2),
        ("rpn.conv.bias", 1 / 2),
    ):
        assert (reduced[name].norm() / whole[name].norm()).item() == pytest.approx(share, rel=1e-3)


SCHEDULE = {
    "GROUP_NORM.NUM_GROUPS": 2,
    "SOLVER.LR_POLICY": "steps_with_decay",
    "SOLVER.STEPS": (0, 25),
    "SOLVER.BASE_LR": 0.1,
    "SOLVER.WARM_UP_ITERS": 20,
    "SOLVER.WEIGHT_DECAY": 0.05,
}


class TwoLayers(RpnOnly):
    """A detector as far as its parameter groups go."""

    def __init__(self, config, inputs=2, width=4):
        super().__init__(config, Backbone(), Conv(inputs, width, 3, config.GROUP_NORM), Conv(width, 3, 1))


def solve(config, model, steps):
    """Yields each step's gradients, once it has been taken."""
    optimizer = OPTIMIZERS[config.SOLVER.OPTIMIZER](model)
    parameters = optimizer.parameters
    for iteration in range(steps):
        for overflow in (torch.nan, 1e30):  # these must do nothing
            optimizer.update(torch.full_like(parameters.flat, overflow), torch.tensor(False), iteration)
        gradient = torch.randn_like(parameters.flat)
        optimizer.update(gradient.clone(), torch.tensor(True), iteration)
        yield iteration, parameters.views(gradient)


def test_the_update_is_detectrons_through_warm_up_and_a_drop():
    config = build(SCHEDULE)
    model = TwoLayers(config)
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
    config = build(
        SCHEDULE, {"MODEL.CONVENTIONS": "torchvision", "SOLVER.OPTIMIZER": name, "SOLVER.WEIGHT_DECAY_GN": 0.05}
    )
    model = TwoLayers(config)
    weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    optimiser = theirs(weights.values(), weight_decay=0.05, **options)
    for iteration, gradients in solve(config, model, 30):
        optimiser.param_groups[0]["lr"] = learning_rate(iteration, config.SOLVER)
        for name, weight in weights.items():
            weight.grad = gradients[name]
        optimiser.step()
    assert_close({name: weight.data for name, weight in model.named_parameters()}, weights, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(16, 200), (200, 16), (24, 40)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_their_values(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    uneven = left * torch.logspace(0, -2, min(shape)) @ right
    between = left.T @ orthogonalised([1000 * uneven, torch.ones(shape)])[0] @ right.T
    assert_close(between, between.diagonal().diag(), atol=1e-3, rtol=0)
    assert 0.65 < between.diagonal().min() <= between.diagonal().max() < 1.25
    assert not orthogonalised([torch.zeros(shape)])[0].any()


def test_orthogonalising_a_gradient_of_few_directions_equals_the_papers_steps_in_double_precision():
    matrix = torch.randn(128, 3) @ torch.randn(3, 1152) + 1e-3 * torch.randn(128, 1152)
    x = matrix.double() / matrix.norm()
    for _ in range(5):
        x = 3.4445 * x - 4.775 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
    assert (orthogonalised([matrix])[0] - x).norm() < 0.01 * x.norm()


def test_muon_is_pytorchs_for_a_hidden_layer_and_adamw_for_the_rest():
    settings = {"MODEL.CONVENTIONS": "torchvision", "SOLVER.OPTIMIZER": "muon", "SOLVER.WEIGHT_DECAY_GN": 0.05}
    config = build(SCHEDULE, settings)
    model = TwoLayers(config, inputs=16, width=32)
    rest = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    matrix = rest.pop("fpn.weight").flatten(1)
    # Its steps are matched to AdamW's in size, and ours are twice that.
    muon = torch.optim.Muon([matrix], weight_decay=0.05 / 2, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(rest.values(), weight_decay=0.05)
    for iteration, gradients in solve(config, model, 10):
        matrix.grad = gradients["fpn.weight"].flatten(1)
        for name, weight in rest.items():
            weight.grad = gradients[name]
        for optimiser, factor in ((muon, 2), (adamw, 1)):
            optimiser.param_groups[0]["lr"] = factor * learning_rate(iteration, config.SOLVER)
            optimiser.step()
    ours = {name: weight.data for name, weight in model.named_parameters()}
    assert (ours.pop("fpn.weight").flatten(1) - matrix).norm() < 0.03 * matrix.norm()  # it works in bf16
    assert_close(ours, rest, atol=1e-4, rtol=1e-4)


def test_each_block_of_the_body_learns_more_slowly_than_the_next():
    model = build_detector(demo_config({"SOLVER.LAYER_DECAY": 0.5, "SOLVER.BODY_LR_FACTOR": 0.2}))
    rates = {weight: group.lr_factor for group in model.parameter_groups() for weight in group.parameters}
    expected = {
        "fpn.output.p2.weight": 1,
        "body.res5.1.convs.1.weight": 0.2,
        "body.res5.0.shortcut.weight": 0.1,
        "body.res4.1.convs.0.weight": 0.05,
        "body.stem.weight": 0.2 / 2**8,  # under ResNet-18's eight blocks
    }
    assert {name: rates[model.get_parameter(name)] for name in expected} == pytest.approx(expected)
