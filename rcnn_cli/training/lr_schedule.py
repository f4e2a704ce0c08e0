"""The learning rate at each iteration."""

import bisect
import math

from rcnn_cli.config.schema import SolverConfig


def learning_rate(iteration: int, solver: SolverConfig) -> float:
    """`iteration` counts from 0."""
    return _after_warm_up(iteration, solver) * _warm_up(iteration, solver)


def _after_warm_up(iteration: int, solver: SolverConfig) -> float:
    steps_taken = bisect.bisect_right(solver.STEPS, iteration) - 1
    match solver.LR_POLICY:
        case "steps_with_decay":
            return solver.BASE_LR * solver.GAMMA**steps_taken
        case "steps_with_lrs":
            return solver.LRS[steps_taken]
        case "step":
            return solver.BASE_LR * solver.GAMMA ** (iteration // solver.STEP_SIZE)
        case "cosine_decay":
            return solver.BASE_LR * (1 + math.cos(math.pi * iteration / solver.MAX_ITER)) / 2
        case "exp_decay":
            return solver.BASE_LR * math.pow(solver.GAMMA, iteration / solver.MAX_ITER)
        case "late_linear":
            return solver.BASE_LR * min(1, (1 - iteration / solver.MAX_ITER) / 0.6)


def _warm_up(iteration: int, solver: SolverConfig) -> float:
    if iteration >= solver.WARM_UP_ITERS:
        return 1.0
    progress = iteration / solver.WARM_UP_ITERS if solver.WARM_UP_METHOD == "linear" else 0
    return solver.WARM_UP_FACTOR + (1 - solver.WARM_UP_FACTOR) * progress


def momentum(iteration: int, solver: SolverConfig) -> float:
    """The momentum that makes PyTorch's SGD take Detectron's steps.

    Detectron keeps a velocity, and PyTorch that velocity over the rate. They agree while the rate is constant, and when
    it jumps, since Detectron then rescales its velocity. A gradual change, as in warm-up, has to be undone here.
    """
    before = learning_rate(max(0, iteration - 1), solver)
    now = learning_rate(iteration, solver)
    if min(before, now) == 0 or (
        solver.SCALE_MOMENTUM and max(before / now, now / before) > solver.SCALE_MOMENTUM_THRESHOLD
    ):
        return solver.MOMENTUM
    return solver.MOMENTUM * before / now
