"""The processes that train together, one for each GPU. With a single process, every collective does nothing."""

from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from rcnn_cli.messages import RunError


class LostContact(RunError):
    """Another process has ended. Its value error is the one to show."""


class ProcessGroup(NamedTuple):
    rank: int = 0
    size: int = 1
    local_size: int = 1

    @property
    def is_main(self) -> bool:
        """Only rank 0 writes files and talks to the user."""
        return self.rank == 0

    def share_of(self, count: int) -> tuple[int, int]:
        """The start and end of this process's part of `count` things. Rank 0's is never empty."""
        return -(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size)

    def all_reduce(self, tensor: Tensor) -> None:
        """Replace `tensor` by its sum over the processes."""
        self._exchange(dist.all_reduce, tensor)

    def barrier(self) -> None:
        """Wait until every process has come this far."""
        self.gather(None)

    def gather[T](self, value: T) -> list[T]:
        """Every process's value, in order of rank."""
        everyone = [value] * self.size
        self._exchange(dist.all_gather_object, everyone, value)
        return everyone

    def broadcast[T](self, value: T) -> T:
        """Rank 0's value."""
        parcel = [value]
        self._exchange(dist.broadcast_object_list, parcel)
        return parcel[0]

    def _exchange(self, collective: Callable[..., object], *arguments: object) -> None:
        if self.size > 1:
            try:
                collective(*arguments)
            except RuntimeError as error:
                raise LostContact(f"Process {self.rank} lost contact with the others: {error}") from None
