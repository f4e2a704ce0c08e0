"""The processes that train together, one for each GPU. A team of one has nobody to talk to, and says nothing."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch.distributed as dist
from torch import Tensor

from rcnn_cli.messages import RunError

T = TypeVar("T")


class LostContact(RunError):
    """Another process has ended. Its own error is the one to show."""


class ProcessGroup(NamedTuple):
    rank: int = 0
    size: int = 1
    local_size: int = 1

    @property
    def is_main(self) -> bool:
        """The leader alone writes files and talks to the user."""
        return self.rank == 0

    def share_of(self, count: int) -> tuple[int, int]:
        """The start and end of this process's part of `count` things. The leader's is never empty."""
        return -(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size)

    def all_reduce(self, tensor: Tensor) -> None:
        self._exchange(dist.all_reduce, tensor)

    def gather(self, own: T) -> list[T]:
        """Everyone's, in order of rank."""
        everyone = [own] * self.size
        self._exchange(dist.all_gather_object, everyone, own)
        return everyone

    def broadcast(self, own: T) -> T:
        parcel = [own]
        self._exchange(dist.broadcast_object_list, parcel)
        return parcel[0]

    def _exchange(self, collective: Callable[..., object], *arguments: object) -> None:
        if self.size > 1:
            try:
                collective(*arguments)
            except RuntimeError as error:
                raise LostContact(f"Process {self.rank} lost contact with the others: {error}") from None
