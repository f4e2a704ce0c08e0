"""A batch's feature maps at every pyramid level, for operations such as RoIAlign that read data-dependent positions."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor


class Pyramid:
    def __init__(self, maps: Sequence[Tensor]) -> None:
        """`maps` are [B, C, H, W], the finest first."""
        self.maps = [level.contiguous(memory_format=torch.channels_last) for level in maps]

    @cached_property
    def table(self) -> Tensor:
        """All maps as one float32 matrix [cells, C], by level, image, y and x. One look-up then serves all levels."""
        with (
            torch.enable_grad()
        ):  # the result is cached, and a later caller may need gradients even if this one doesn't
            return torch.cat([level.permute(0, 2, 3, 1).flatten(0, 2) for level in self.maps]).float()

    @cached_property
    def _sizes(self) -> Tensor:
        # Filled on the device, because a CUDA graph cannot hold a copy from the host.
        sides = [level.new_full((), side, dtype=torch.long) for level in self.maps for side in level.shape[:1:-1]]
        return torch.stack(sides).view(-1, 2)

    def sizes(self, levels: Tensor) -> Tensor:
        """The width and height of the maps at `levels` [B, N], as [B, N, 2]."""
        return self._sizes[levels]

    def starts(self, levels: Tensor) -> Tensor:
        """Return the row of `table` at which each image's map at `levels` [B, N] begins.

        The cell (y, x) of that map is the row `start + y * width + x`.
        """
        cells = self._sizes[:, 0] * self._sizes[:, 1]
        image = torch.arange(len(levels), device=levels.device)[:, None]
        return (cells.cumsum(0) - cells)[levels] * len(levels) + image * cells[levels]
