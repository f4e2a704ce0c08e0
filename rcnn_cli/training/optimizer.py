"""The update of the weights: Detectron's SGD with momentum, or AdamW (Loshchilov and Hutter 2019)."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from rcnn_cli.config.schema import Config
from rcnn_cli.training.flat_parameters import FlatParameters, Kind
from rcnn_cli.training.lr_schedule import learning_rate, momentum
from rcnn_cli.weights.types import Tensors


class Optimizer(ABC):
    def __init__(self, parameters: FlatParameters, config: Config) -> None:
        self.parameters = parameters
        self.options = config.SOLVER
        self.conventions = config.conventions
        self.velocity = torch.zeros_like(parameters.flat)

    def update(self, gradient: Tensor, is_finite: Tensor, iteration: int) -> None:
        """Does nothing unless `is_finite`, and the host need not wait to know."""
        skip = None if gradient.is_mps else (~is_finite).float()  # that backend's kernels take no such flag
        if skip is None and not is_finite:
            return
        for kind in self.parameters.spans:
            self._update(kind, gradient, skip, iteration)

    @abstractmethod
    def _update(self, kind: Kind, gradient: Tensor, skip: Tensor | None, iteration: int) -> None: ...

    def _rate_and_decay(self, kind: Kind, iteration: int) -> tuple[float, float]:
        rate = learning_rate(iteration, self.options)
        decay = self.options.WEIGHT_DECAY
        if kind == "body":
            return rate * self.options.BODY_LR_FACTOR, decay
        if kind == "bias":
            return rate * self.conventions.bias_rate, decay * self.conventions.bias_decay
        return rate, self.options.WEIGHT_DECAY_GN if kind == "norm" else decay

    def _parts(self, kind: Kind, *buffers: Tensor) -> list[list[Tensor]]:
        return [[buffer[self.parameters.spans[kind]]] for buffer in buffers]

    def _named(self, prefix: str, buffer: Tensor) -> Tensors:
        return {f"{prefix}.{name}": tensor for name, tensor in self.parameters.views(buffer).items()}

    def state(self) -> Tensors:
        return self._named("velocity", self.velocity)


class Sgd(Optimizer):
    def _update(self, kind: Kind, gradient: Tensor, skip: Tensor | None, iteration: int) -> None:
        rate, decay = self._rate_and_decay(kind, iteration)
        weights, gradients, velocities = self._parts(kind, self.parameters.flat, gradient, self.velocity)
        sgd(
            weights,
            gradients,
            list(velocities),
            fused=True,
            found_inf=skip,
            lr=rate,
            momentum=max(momentum(iteration, self.options), 1e-30),  # at 0, the kernel wants no buffer
            weight_decay=decay,
            dampening=0,
            nesterov=False,
            maximize=False,
        )


class AdamW(Optimizer):
    def __init__(self, parameters: FlatParameters, config: Config) -> None:
        super().__init__(parameters, config)
        self.squares = torch.zeros_like(parameters.flat)
        self.steps = parameters.flat.new_zeros(())

    def update(self, gradient: Tensor, is_finite: Tensor, iteration: int) -> None:
        super().update(gradient, is_finite, iteration)
        self.steps += is_finite

    def _update(self, kind: Kind, gradient: Tensor, skip: Tensor | None, iteration: int) -> None:
        rate, decay = self._rate_and_decay(kind, iteration)
        weights, gradients, means, squares = self._parts(
            kind, self.parameters.flat, gradient, self.velocity, self.squares
        )
        adamw(
            weights,
            gradients,
            means,
            squares,
            [],
            [self.steps.clone()],  # which it counts up, and one count serves every kind
            fused=True,
            found_inf=skip,
            lr=rate,
            beta1=self.options.MOMENTUM,
            beta2=0.999,
            eps=1e-8,
            weight_decay=decay,
            amsgrad=False,
            maximize=False,
        )

    def state(self) -> Tensors:
        steps = {"steps.weight": self.steps}  # for every kind, but stored snapshots have this name
        return super().state() | self._named("squares", self.squares) | steps


OPTIMIZERS: dict[str, type[Sgd | AdamW]] = {"sgd": Sgd, "adamw": AdamW}
