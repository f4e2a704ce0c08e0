"""Results that the host reads a step late, so that a GPU never waits for it."""

import torch

from rcnn_cli.structures import map_tensors, tensors_of


class AsyncCopy[T]:
    """Tensors on their way to the host. Reading them after the next step is queued keeps the GPU busy meanwhile."""

    def __init__(self, nested: T) -> None:
        is_cuda = tensors_of(nested)[0].is_cuda
        self.arrival = torch.cuda.Event() if is_cuda else None
        self.copy = map_tensors(lambda tensor: tensor.to("cpu", non_blocking=is_cuda, copy=True), nested)
        if self.arrival is not None:
            self.arrival.record()

    def read(self) -> T:
        if self.arrival is not None:
            self.arrival.synchronize()
        return self.copy
