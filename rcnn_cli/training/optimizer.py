"""The update of the weights: Detectron's SGD with momentum, or AdamW (Loshchilov and Hutter 2019)."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from rcnn_cli.config.schema import SolverConfig
from rcnn_cli.training.flat_parameters import FlatParameters, Span
from rcnn_cli.training.lr_schedule import learning_rate, momentum
from rcnn_cli.weights.types import Tensors


class Optimizer(ABC):
    def __init__(self, parameters: FlatParameters, options: SolverConfig) -> None:
        self.parameters = parameters
        self.options = options
        self.velocity = torch.zeros_like(parameters.flat)

    def update(self, gradient: Tensor, is_finite: Tensor, iteration: int) -> None:
        """Take one step, unless `is_finite` is false. The device decides that, so the host does not wait for it."""
        skip = None if gradient.is_mps else (~is_finite).float()  # that backend's kernels take no such flag
        if skip is None and not is_finite:
            return
        for span in self.parameters.spans:
            self._update(span, gradient, skip, iteration)

    @abstractmethod
    def _update(self, span: Span, gradient: Tensor, skip: Tensor | None, iteration: int) -> None: ...

    def _parts(self, span: Span, *buffers: Tensor) -> list[list[Tensor]]:
        return [[buffer[span.elements]] for buffer in buffers]

    def _named(self, prefix: str, buffer: Tensor) -> Tensors:
        return {f"{prefix}.{name}": tensor for name, tensor in self.parameters.views(buffer).items()}

    def state(self) -> Tensors:
        return self._named("velocity", self.velocity)


class Sgd(Optimizer):
    def _update(self, span: Span, gradient: Tensor, skip: Tensor | None, iteration: int) -> None:
        weights, gradients, velocities = self._parts(span, self.parameters.flat, gradient, self.velocity)
        sgd(
            weights,
            gradients,
            list(velocities),
            fused=True,
            found_inf=skip,
            lr=learning_rate(iteration, self.options) * span.lr_factor,
            momentum=max(momentum(iteration, self.options), 1e-30),  # at 0, the kernel wants no buffer
            weight_decay=span.weight_decay,
            dampening=0,
            nesterov=False,
            maximize=False,
        )


class AdamW(Optimizer):
    def __init__(self, parameters: FlatParameters, options: SolverConfig) -> None:
        super().__init__(parameters, options)
        self.squares = torch.zeros_like(parameters.flat)
        self.steps = parameters.flat.new_zeros(())

    def update(self, gradient: Tensor, is_finite: Tensor, iteration: int) -> None:
        super().update(gradient, is_finite, iteration)
        self.steps += is_finite

    def _update(self, span: Span, gradient: Tensor, skip: Tensor | None, iteration: int) -> None:
        weights, gradients, means, squares = self._parts(
            span, self.parameters.flat, gradient, self.velocity, self.squares
        )
        adamw(
            weights,
            gradients,
            means,
            squares,
            [],
            [self.steps.clone()],  # the kernel counts this up, and one count serves every group
            fused=True,
            found_inf=skip,
            lr=learning_rate(iteration, self.options) * span.lr_factor,
            beta1=self.options.MOMENTUM,
            beta2=0.999,
            eps=1e-8,
            weight_decay=span.weight_decay,
            amsgrad=False,
            maximize=False,
        )

    def state(self) -> Tensors:
        steps = {"steps.weight": self.steps}  # for every group, but stored snapshots have this name
        return super().state() | self._named("squares", self.squares) | steps


OPTIMIZERS: dict[str, type[Sgd | AdamW]] = {"sgd": Sgd, "adamw": AdamW}
