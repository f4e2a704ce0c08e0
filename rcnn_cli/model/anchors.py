"""Anchors: the reference boxes that the RPN scores and moves (Faster R-CNN section 3.1.1, FPN section 4.1).

Each level of the pyramid has a few *cell anchors*, repeated at every cell of its feature map. An image's anchors form
one list, ordered by level, y, x and place in the cell, which is also the order of a channels-last network's outputs.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rcnn_cli.config.conventions import Conventions, RetinaConventions
from rcnn_cli.config.model_schema import FpnConfig, RetinaNetConfig, RpnConfig

_ROW = 1 << 14  # more cells than any row of a feature map has


class AnchorLevel(NamedTuple):
    number: int | None  # 2 for P2; None where there is no pyramid
    stride: int
    sizes: tuple[float, ...]
    ratios: tuple[float, ...]
    by_size: bool  # within a cell the ratio varies fastest; otherwise the size does

    @property
    def suffix(self) -> str:
        """What Detectron appends to the names of this level's blobs."""
        return "" if self.number is None else f"_fpn{self.number}"

    def map_length(self, pixels: int) -> int:
        """How many cells this level's map has along a side of so many `pixels`."""
        return (pixels + self.stride - 1) // self.stride  # with no negative number, which ONNX would round up


def single_level(options: RpnConfig, conventions: Conventions) -> list[AnchorLevel]:
    """Faster R-CNN's own: every size and ratio on one map."""
    return [AnchorLevel(None, options.STRIDE, options.SIZES, options.ASPECT_RATIOS, conventions.anchors_by_size)]


def fpn_levels(options: FpnConfig, conventions: Conventions) -> list[AnchorLevel]:
    """One size a level, which doubles as the stride does."""
    ratios, by_size = options.RPN_ASPECT_RATIOS, conventions.anchors_by_size
    return [
        AnchorLevel(number, 2**number, (options.RPN_ANCHOR_START_SIZE * 2**step,), ratios, by_size)
        for step, number in enumerate(range(options.RPN_MIN_LEVEL, options.RPN_MAX_LEVEL + 1))
    ]


def retina_level(number: int, options: RetinaNetConfig, conventions: RetinaConventions) -> AnchorLevel:
    """A few sizes, which fill the gap up to the next level's."""
    steps = options.SCALES_PER_OCTAVE
    sizes = [options.ANCHOR_SCALE * 2**number * 2 ** (step / steps) for step in range(steps)]
    whole = tuple(math.floor(size) if conventions.whole_sizes else size for size in sizes)
    return AnchorLevel(number, 2**number, whole, options.ASPECT_RATIOS, conventions.anchors_by_size)


def cell_anchors(level: AnchorLevel, conventions: Conventions) -> Tensor:
    """The anchors of the top-left cell, [anchors_per_cell, 4]."""
    if level.by_size:
        shapes = [(size, ratio) for size in level.sizes for ratio in level.ratios]
    else:
        shapes = [(size, ratio) for ratio in level.ratios for size in level.sizes]
    half_sides = torch.tensor([_sides(size, ratio, level.stride, conventions) for size, ratio in shapes]) / 2
    return conventions.anchor_centre * level.stride + torch.cat([-half_sides, half_sides], 1)


def _sides(size: float, ratio: float, stride: int, conventions: Conventions) -> tuple[float, float]:
    width = size / math.sqrt(ratio)
    height = size * math.sqrt(ratio)
    match conventions.anchor_rounding:
        case "at_stride":  # the shape is rounded while it is one cell in area, and only then enlarged
            cell_width = round(math.sqrt(stride**2 / ratio))
            return cell_width * size / stride, round(cell_width * ratio) * size / stride
        case "corners":
            return 2 * round(width / 2), 2 * round(height / 2)
        case "none":
            return width, height


class AnchorPosition(NamedTuple):
    """Where some anchors lie in the pyramid."""

    level: Tensor  # counted from the finest
    y: Tensor
    x: Tensor
    in_cell: Tensor


@dataclass(frozen=True)
class Anchors:
    """All the anchors of one canvas."""

    boxes: Tensor  # [A, 4]
    maps: tuple[tuple[int, int], ...]  # rows and columns of each level
    anchors_per_cell: int

    @property
    def counts(self) -> list[int]:
        """Anchors a level."""
        return [rows * columns * self.anchors_per_cell for rows, columns in self.maps]

    @cached_property
    def ids(self) -> Tensor:
        """[A], a number for each anchor that is the same on a canvas of any size, so padding changes no random draw.

        It is `((y * _ROW + x) * levels + level) * anchors_per_cell + in_cell`, which `locate` takes apart again.
        """
        device, step = self.boxes.device, len(self.maps) * self.anchors_per_cell
        y, x = (torch.arange(count, device=device) for count in self.maps[0])
        cells = ((y[:, None] * _ROW + x) * step)[..., None]
        within = torch.arange(step, device=device).view(-1, self.anchors_per_cell)
        return torch.cat([(cells[:rows, :columns] + own).flatten() for (rows, columns), own in zip(self.maps, within)])

    def locate(self, indices: Tensor) -> AnchorPosition:
        ids, levels = self.ids[indices], len(self.maps)
        cell = ids // (levels * self.anchors_per_cell)
        return AnchorPosition(
            ids // self.anchors_per_cell % levels, cell // _ROW, cell % _ROW, ids % self.anchors_per_cell
        )


class AnchorGrid(nn.Module):
    """Lays the cell anchors over a canvas. This takes a few small kernels, so nothing is cached."""

    cell_anchors: Tensor  # [levels, anchors_per_cell, 4]

    def __init__(self, levels: list[AnchorLevel], conventions: Conventions) -> None:
        super().__init__()
        self.levels = levels
        self.stride_from_map = conventions.stride_from_map
        by_level = torch.stack([cell_anchors(level, conventions) for level in self.levels])
        self.anchors_per_cell = by_level.shape[1]
        self.register_buffer("cell_anchors", by_level, persistent=False)

    def forward(self, height: int, width: int) -> Anchors:
        device = self.cell_anchors.device
        maps = tuple((level.map_length(height), level.map_length(width)) for level in self.levels)
        boxes = []
        for index, ((rows, columns), (step_x, step_y)) in enumerate(zip(maps, self.steps(height, width))):
            y = torch.arange(rows, device=device)[:, None]
            x = torch.arange(columns, device=device)
            shifts = torch.stack(torch.broadcast_tensors(x * step_x, y * step_y) * 2, -1)  # [rows, columns, 4]
            boxes.append((shifts[:, :, None] + self.cell_anchors[index]).view(-1, 4))
        return Anchors(torch.cat(boxes), maps, self.anchors_per_cell)

    def steps(self, height: int, width: int) -> list[tuple[int, int]]:
        """How far apart each level's anchors lie, in x and in y."""
        if self.stride_from_map:
            return [(width // level.map_length(width), height // level.map_length(height)) for level in self.levels]
        return [(level.stride, level.stride) for level in self.levels]
