"""The simple feature pyramid of ViTDet (Li et al. 2022, section 3), for a ViT or any backbone that has no pyramid.

Every level is made from the last map alone: the finer ones by learnt upsampling, and the coarser ones by pooling.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from rcnn_cli.messages import InputError
from rcnn_cli.model.backbone.fpn import Neck
from rcnn_cli.model.layers import Conv, Norm, Upsample, xavier


class SimplePyramid(Neck):
    def __init__(self, channels: int, stride: int, levels: range, width: int, norm: Norm) -> None:
        super().__init__()
        if stride.bit_count() != 1:
            raise InputError(f"The backbone's stride must be a power of two, and it is {stride}.")
        self.channels, self.levels, self.own_level = width, levels, stride.bit_length() - 1
        self.branches = nn.ModuleDict()
        for level in (level for level in levels if level <= 5):
            layers: list[nn.Module] = []
            inputs = channels
            for _ in range(self.own_level - level):
                layers += [Upsample(inputs, max(width, inputs // 2), xavier), nn.GELU()]
                inputs = max(width, inputs // 2)
            layers += [Conv(inputs, width, 1, norm), Conv(width, width, 3, norm)]
            self.branches[f"p{level}"] = nn.Sequential(*layers)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        outputs: list[Tensor] = []
        for level in self.levels:
            if level > 5:  # as in the FPN, since the canvas need not be a multiple of such a stride
                outputs.append(outputs[-1][:, :, ::2, ::2])
                continue
            x = F.max_pool2d(maps[-1], 2 ** (level - self.own_level)) if level > self.own_level else maps[-1]
            outputs.append(self.branches[f"p{level}"](x))
        return outputs
