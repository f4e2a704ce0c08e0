"""The update of the weights: Detectron's SGD, AdamW (Loshchilov and Hutter 2019), or Muon (Jordan et al. 2024)."""

from abc import ABC, abstractmethod
from collections import defaultdict

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from rcnn_cli.model.detector import Detector
from rcnn_cli.model.parameter_groups import BODY
from rcnn_cli.training.flat_parameters import FlatParameters, Span
from rcnn_cli.training.lr_schedule import learning_rate, momentum
from rcnn_cli.weights.types import Tensors

_OUTPUT_LAYERS = ("objectness.weight", "classes.weight", "deltas.weight", "logits.weight")
_NARROWEST_MATRIX = 16
_MUON_STEP = 0.4  # the root mean square of its step's entries, over the rate. AdamW's is about 0.2


class Optimizer(ABC):
    def __init__(self, model: Detector) -> None:
        """It moves the model's weights into one flat tensor."""
        self.parameters = FlatParameters(model, self.is_matrix)
        self.options = model.config.SOLVER
        self.velocity = torch.zeros_like(self.parameters.flat)

    def is_matrix(self, name: str, weight: Tensor) -> bool:
        return False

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
    def __init__(self, model: Detector) -> None:
        super().__init__(model)
        self.squares = torch.zeros_like(self.velocity)
        self.steps = self.velocity.new_zeros(())

    def update(self, gradient: Tensor, is_finite: Tensor, iteration: int) -> None:
        self.steps += is_finite
        super().update(gradient, is_finite, iteration)

    def _update(self, span: Span, gradient: Tensor, skip: Tensor | None, iteration: int) -> None:
        weights, gradients, means, squares = self._parts(
            span, self.parameters.flat, gradient, self.velocity, self.squares
        )
        # `torch.optim.adamw` launches three more kernels to count each group's steps. One count serves all of ours.
        torch._fused_adamw_(
            weights,
            gradients,
            means,
            squares,
            [],
            [self.steps],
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


class Muon(AdamW):
    """Orthogonal steps for the hidden layers of the neck and the heads, and AdamW for the rest.

    A new layer's inputs are much alike, so a few directions make up most of its gradient, and AdamW is slow to learn
    the others. An orthogonal step goes equally far in all of them.
    """

    def is_matrix(self, name: str, weight: Tensor) -> bool:
        is_hidden = not name.startswith(BODY) and not name.endswith(_OUTPUT_LAYERS)
        return is_hidden and weight.ndim > 1 and min(weight.shape[:2]) >= _NARROWEST_MATRIX

    def _update(self, span: Span, gradient: Tensor, skip: Tensor | None, iteration: int) -> None:
        if not span.matrices:
            super()._update(span, gradient, skip, iteration)
            return
        [weights], [gradients], [velocity] = self._parts(span, self.parameters.flat, gradient, self.velocity)
        goes = weights.new_ones(()) if skip is None else 1 - skip
        rate = goes * (learning_rate(iteration, self.options) * span.lr_factor)
        gradients.nan_to_num_(0, 0, 0).mul_(goes)  # a step that is skipped must still compute nothing infinite
        velocity.lerp_(gradients, goes * (1 - self.options.MOMENTUM))
        weights.mul_(1 - rate * span.weight_decay)
        gradients.lerp_(velocity, self.options.MOMENTUM)  # Nesterov's look ahead
        by_side = defaultdict[int, list[tuple[Tensor, Tensor]]](list)
        for elements, rows in span.matrices:
            ahead, matrix = (_wide(each[elements].view(rows, -1)) for each in (gradient, self.parameters.flat))
            by_side[len(matrix)].append((ahead, matrix))
        for pairs in by_side.values():
            for step, (_, matrix) in zip(orthogonalised([ahead for ahead, _ in pairs]), pairs):
                matrix.addcmul_(step, rate, value=-_MUON_STEP * step.shape[1] ** 0.5)


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if len(matrix) > matrix.shape[1] else matrix


def orthogonalised(matrices: list[Tensor]) -> list[Tensor]:
    """`matrices` with their singular values brought near 1, by Newton-Schulz steps with Jordan's coefficients.

    A step is `x = (a + b * gram + c * gram @ gram) @ x`, where `gram` is `x @ x.T`. The matrices are of one height, and
    most are many times as wide. So the steps are taken on the small `gram`s alone, as one batch, and their product is
    applied to each `x` once.
    """
    gram = torch.stack([x @ x.T for x in matrices])
    squared_norms = gram.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-24)[:, None, None]
    gram = gram / squared_norms
    step = _newton_schulz_step(gram)
    product = step * squared_norms.rsqrt()
    for _ in range(4):
        gram = step @ gram @ step
        step = _newton_schulz_step(gram)
        product = step @ product
    return [factor @ x for factor, x in zip(product, matrices)]


def _newton_schulz_step(gram: Tensor) -> Tensor:
    step = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    step.diagonal(dim1=1, dim2=2).add_(3.4445)
    return step


OPTIMIZERS: dict[str, type[Sgd | AdamW]] = {"sgd": Sgd, "adamw": AdamW, "muon": Muon}
