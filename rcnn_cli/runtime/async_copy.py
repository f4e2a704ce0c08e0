"""Results that the host reads a step late, so that a GPU never waits for it."""

import torch
from torch import Tensor


class AsyncCopy:
    """Tensors on their way to the host. Reading them after the next step is queued keeps the GPU busy meanwhile."""

    def __init__(self, *tensors: Tensor) -> None:
        self.arrival = torch.cuda.Event() if tensors[0].is_cuda else None
        self.tensors = [tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True) for tensor in tensors]
        if self.arrival is not None:
            self.arrival.record()

    def read(self) -> list[Tensor]:
        if self.arrival is not None:
            self.arrival.synchronize()
        return self.tensors
