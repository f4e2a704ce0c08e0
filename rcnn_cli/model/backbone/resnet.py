"""ResNet (He et al. 2016) and ResNeXt (Xie et al. 2017). Stage `res{n}` has a stride of `2 ** n`."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rcnn_cli.config.model_schema import GroupNormConfig, ResNetConfig
from rcnn_cli.model.backbone.interface import Backbone
from rcnn_cli.model.layers import Conv, KernelModule, Norm, is_hooked
from rcnn_cli.ops.conv import FoldedBlock

BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


class Block(nn.Module):
    """A few convolutions, and a shortcut that joins before the last ReLU."""

    def __init__(self, convs: list[Conv], shortcut: Conv | None) -> None:
        super().__init__()
        self.convs = nn.ModuleList(convs)
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        skip = x if self.shortcut is None else self.shortcut(x)
        *first, last = self.convs
        for conv in first:
            x = conv(x)
        y: Tensor = last(x, skip)
        return y

    def folded(self, dtype: torch.dtype) -> FoldedBlock:
        """Its weights with the frozen norms multiplied in, for the kernel that runs a whole stage."""
        convs = [conv.folded(dtype) for conv in self.convs if isinstance(conv, Conv)]
        return FoldedBlock(convs, None if self.shortcut is None else self.shortcut.folded(dtype))


class Stage(KernelModule, nn.Sequential):
    """Blocks, one after another. A GPU has one kernel for them all, if their norms are frozen."""

    def forward(self, x: Tensor) -> Tensor:
        fused = self.kernels.stage
        if fused is None or is_hooked(self) or any(isinstance(layer, nn.GroupNorm) for layer in self.modules()):
            for block in self:
                x = block(x)
            return x
        return fused(x, [block.folded(x.dtype) for block in self if isinstance(block, Block)])


class ResNetDesign(NamedTuple):
    """Makes the stem and the stages of one ResNet. A C4 model has the last stage in its box head."""

    depth: int
    options: ResNetConfig
    group_norm: GroupNormConfig

    def channels(self, number: int) -> int:
        """What `res{number}` puts out; the stem is number 1."""
        if self.depth < 50:
            return self.options.WIDTH_PER_GROUP << max(0, number - 2)
        return 64 if number == 1 else 64 << number

    def stem(self) -> Conv:
        return Conv(3, self.channels(1), 7, self._norm(self.options.STEM_FUNC), relu=True, stride=2)

    def stage(self, number: int, stride: int, dilation: int = 1) -> Stage:
        """Only its first block strides, and changes the number of channels."""
        first = self._block(number, self.channels(number - 1), stride, dilation)
        count = BLOCKS[self.depth][number - 2]
        return Stage(first, *(self._block(number, self.channels(number), 1, dilation) for _ in range(count - 1)))

    def _block(self, number: int, inputs: int, stride: int, dilation: int) -> Block:
        options, outputs = self.options, self.channels(number)
        norm = self._norm(options.TRANS_FUNC)
        if self.depth < 50:
            convs = [
                Conv(inputs, outputs, 3, norm, relu=True, stride=stride, dilation=dilation),
                Conv(outputs, outputs, 3, norm, relu=True, dilation=dilation),
            ]
        else:  # a bottleneck
            inner = options.NUM_GROUPS * options.WIDTH_PER_GROUP << (number - 2)
            early, late = (stride, 1) if options.STRIDE_1X1 else (1, stride)
            convs = [
                Conv(inputs, inner, 1, norm, relu=True, stride=early),
                Conv(inner, inner, 3, norm, relu=True, stride=late, dilation=dilation, groups=options.NUM_GROUPS),
                Conv(inner, outputs, 1, norm, relu=True),
            ]
        if inputs == outputs:
            return Block(convs, None)
        return Block(convs, Conv(inputs, outputs, 1, self._norm(options.SHORTCUT_FUNC), stride=stride))

    def _norm(self, function_name: str) -> Norm:
        return self.group_norm if "_gn_" in function_name else "frozen"


class ResNet(Backbone):
    def __init__(self, design: ResNetDesign, last_stage: int, freeze_at: int) -> None:
        """The stem, which is number 1, and the stages up to `freeze_at` do not learn."""
        super().__init__()
        self.stem = design.stem()
        self.numbers = range(2, last_stage + 1)
        for number in self.numbers:
            dilation = design.options.RES5_DILATION if number == 5 else 1
            self.add_module(f"res{number}", design.stage(number, 1 if number == 2 or dilation > 1 else 2, dilation))
        for frozen in list(self.children())[:freeze_at]:
            frozen.requires_grad_(False)
        coarsest = 16 if design.options.RES5_DILATION > 1 else 32
        self.channels = [design.channels(number) for number in self.numbers]
        self.strides = [min(2**number, coarsest) for number in self.numbers]

    def forward(self, pixels: Tensor) -> list[Tensor]:
        x = self.kernels.max_pool(self.stem(pixels))
        maps = []
        for number in self.numbers:
            x = self.get_submodule(f"res{number}")(x)
            maps.append(x)
        return maps
