"""Averaged weights (Polyak and Juditsky 1992), which are less noisy than those of any one step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rcnn_cli.training.flat_parameters import FlatParameters
from rcnn_cli.weights.read import AVERAGE
from rcnn_cli.weights.types import Tensors


class WeightAverage:
    """An exponential moving average of the trainable weights. With a `decay` of 0, it is the weights themselves."""

    def __init__(self, parameters: FlatParameters, decay: float) -> None:
        self.parameters, self.decay = parameters, decay
        self.flat = torch.zeros_like(parameters.flat) if decay else None

    def update(self, iteration: int) -> None:
        """Early on it reaches back only a tenth of the run so far, so that the first weights are soon forgotten."""
        if self.flat is not None:
            self.flat.lerp_(self.parameters.flat, 1 - min(self.decay, iteration / (iteration + 10)))

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        """The weights are swapped in place, since a CUDA graph holds their address."""
        if self.flat is None:
            yield
            return
        trained = self.parameters.flat.clone()
        self.parameters.flat.copy_(self.flat)
        try:
            yield
        finally:
            self.parameters.flat.copy_(trained)

    def state(self) -> Tensors:
        views = {} if self.flat is None else self.parameters.views(self.flat)
        return {AVERAGE + name: tensor for name, tensor in views.items()}
