"""The simple feature pyramid of ViTDet (Li et al. 2022, section 3), for a ViT or any backbone that has no pyramid.

Every level is made from the last map: the finer ones by learnt upsampling, and the coarser ones by pooling. A patch's
token says little of where an edge lies within it, so a few convolutions of the pixels may add that detail, as in
ViT-Adapter (Chen et al. 2023).
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rcnn_cli.config.model_schema import FpnConfig
from rcnn_cli.messages import InputError
from rcnn_cli.model.backbone.fpn import Neck
from rcnn_cli.model.layers import Conv, Norm, Upsample, msra, xavier


class SimplePyramid(Neck):
    def __init__(
        self, channels: Sequence[int], strides: Sequence[int], levels: range, options: FpnConfig, norm: Norm
    ) -> None:
        """`channels` and `strides` are the backbone's, and `levels` are those that the heads read."""
        super().__init__()
        stride, width = strides[-1], options.DIM
        if stride.bit_count() != 1:
            raise InputError(f"The backbone's stride must be a power of two, and it is {stride}.")
        self.channels, self.levels, self.own_level = width, levels, stride.bit_length() - 1
        self.maps_read = min(options.DEEP_MAPS, list(strides).count(stride))
        self.branches = nn.ModuleDict()
        for level in (level for level in levels if level <= 5):
            layers: list[nn.Module] = []
            inputs = sum(channels[-self.maps_read :])
            for _ in range(self.own_level - level):
                outputs = max(width, min(inputs, channels[-1]) // 2)
                layers += [Upsample(inputs, outputs, xavier), nn.GELU()]
                inputs = outputs
            layers += [Conv(inputs, width, 1, norm), Conv(width, width, 3, norm)]
            self.branches[f"p{level}"] = nn.Sequential(*layers)
        finer = range(levels[0], min(self.own_level, levels[-1] + 1))
        self.detail = Detail(options.DETAIL_DIM, finer, width, norm) if options.DETAIL_DIM and finer else None

    def forward(self, maps: list[Tensor], pixels: Tensor) -> list[Tensor]:
        deep = torch.cat(maps[-self.maps_read :], 1)
        details = {} if self.detail is None else self.detail(pixels)
        outputs: list[Tensor] = []
        for level in self.levels:
            if level > 5:  # as in the FPN, since the canvas need not be a multiple of such a stride
                outputs.append(outputs[-1][:, :, ::2, ::2])
                continue
            x = F.max_pool2d(deep, 2 ** (level - self.own_level)) if level > self.own_level else deep
            *upsampling, lateral, output = self.branches[f"p{level}"].children()
            for layer in upsampling:
                x = layer(x)
            outputs.append(output(lateral(x, details.get(level))))
        return outputs


class Detail(nn.Module):
    """A small network that learns from nothing. Each of its stages halves the map and doubles the channels."""

    def __init__(self, first_width: int, levels: range, width: int, norm: Norm) -> None:
        super().__init__()
        widths = [3, *(first_width << stage for stage in range(levels[-1]))]
        self.stages = nn.ModuleList(
            Conv(inputs, outputs, 3, norm, relu=True, init=msra, stride=2) for inputs, outputs in pairwise(widths)
        )
        self.lateral = nn.ModuleDict({f"p{level}": Conv(widths[level], width, 1, norm) for level in levels})

    def forward(self, x: Tensor) -> dict[int, Tensor]:
        maps = {}
        for level, stage in enumerate(self.stages, 1):
            x = stage(x)
            if f"p{level}" in self.lateral:
                maps[level] = self.lateral[f"p{level}"](x)
        return maps
