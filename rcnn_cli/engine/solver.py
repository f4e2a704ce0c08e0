"""The update of the weights: Detectron's SGD with momentum."""

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from rcnn_cli.config.schema import Config
from rcnn_cli.engine.parameters import FlatParameters
from rcnn_cli.engine.schedule import learning_rate, momentum
from rcnn_cli.weights.record import Tensors


class Solver:
    def __init__(self, parameters: FlatParameters, config: Config) -> None:
        self.parameters, self.options = parameters, config.SOLVER
        self.velocity = torch.zeros_like(parameters.flat)
        conventions, decay = config.conventions, config.SOLVER.WEIGHT_DECAY
        self.rate_and_decay = {
            "weight": (1.0, decay),
            "norm": (1.0, config.SOLVER.WEIGHT_DECAY_GN),
            "bias": (conventions.bias_rate, conventions.bias_decay * decay),
        }

    def update(self, gradient: Tensor, is_finite: Tensor, iteration: int) -> None:
        """Does nothing unless `is_finite`, and the host need not wait to know."""
        skip = None if gradient.is_mps else (~is_finite).float()  # that backend's kernel takes no such flag
        if skip is None and not is_finite:
            return
        for kind, span in self.parameters.spans.items():
            factor, decay = self.rate_and_decay[kind]
            sgd(
                [self.parameters.flat[span]],
                [gradient[span]],
                [self.velocity[span]],
                fused=True,
                found_inf=skip,
                lr=factor * learning_rate(iteration, self.options),
                momentum=max(momentum(iteration, self.options), 1e-30),  # at 0, the kernel wants no buffer
                weight_decay=decay,
                dampening=0,
                nesterov=False,
                maximize=False,
            )

    def state(self) -> Tensors:
        return {f"velocity.{name}": tensor for name, tensor in self.parameters.views(self.velocity).items()}
