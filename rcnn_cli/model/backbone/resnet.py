"""ResNet (He et al. 2016) and ResNeXt (Xie et al. 2017). Stage `res{n}` has a stride of `2 ** n`."""

import torch
from torch import Tensor, nn

from rcnn_cli.config.architectures import body_of
from rcnn_cli.config.schema import Config
from rcnn_cli.model.layers import Conv, KernelModule, Norm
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
        convs = [conv.folded(dtype) for conv in self.convs if isinstance(conv, Conv)]
        return FoldedBlock(convs, None if self.shortcut is None else self.shortcut.folded(dtype))


class Stage(KernelModule, nn.Sequential):
    """Blocks, one after another. A GPU has one kernel for them all, if their norms are frozen."""

    def forward(self, x: Tensor) -> Tensor:
        if self.kernels.stage is not None and not any(isinstance(layer, nn.GroupNorm) for layer in self.modules()):
            return self.kernels.stage(x, [block.folded(x.dtype) for block in self if isinstance(block, Block)])
        for block in self:
            x = block(x)
        return x


def stage_channels(config: Config, number: int) -> int:
    """What `res{number}` puts out; the stem is number 1."""
    if body_of(config).depth < 50:
        return config.RESNETS.WIDTH_PER_GROUP << max(0, number - 2)
    return 64 if number == 1 else 64 << number


def stage(config: Config, number: int, stride: int, dilation: int = 1) -> Stage:
    blocks = []
    for index in range(BLOCKS[body_of(config).depth][number - 2]):
        inputs = stage_channels(config, number if index else number - 1)
        blocks.append(_block(config, number, inputs, 1 if index else stride, dilation))
    return Stage(*blocks)


def _block(config: Config, number: int, inputs: int, stride: int, dilation: int) -> Block:
    options = config.RESNETS
    outputs = stage_channels(config, number)
    norm = _norm(config, options.TRANS_FUNC)
    if body_of(config).depth < 50:
        convs = [
            Conv(inputs, outputs, 3, norm, relu=True, stride=stride, dilation=dilation),
            Conv(outputs, outputs, 3, norm, relu=True, dilation=dilation),
        ]
    else:
        inner = options.NUM_GROUPS * options.WIDTH_PER_GROUP << (number - 2)
        early, late = (stride, 1) if options.STRIDE_1X1 else (1, stride)
        convs = [
            Conv(inputs, inner, 1, norm, relu=True, stride=early),
            Conv(inner, inner, 3, norm, relu=True, stride=late, dilation=dilation, groups=options.NUM_GROUPS),
            Conv(inner, outputs, 1, norm, relu=True),
        ]
    if inputs == outputs:
        return Block(convs, None)
    return Block(convs, Conv(inputs, outputs, 1, _norm(config, options.SHORTCUT_FUNC), stride=stride))


def _norm(config: Config, function_name: str) -> Norm:
    return config.GROUP_NORM if "_gn_" in function_name else "frozen"


class ResNet(KernelModule):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.stem = Conv(3, stage_channels(config, 1), 7, _norm(config, config.RESNETS.STEM_FUNC), relu=True, stride=2)
        self.numbers = range(2, body_of(config).last_stage + 1)
        for number in self.numbers:
            dilation = config.RESNETS.RES5_DILATION if number == 5 else 1
            self.add_module(f"res{number}", stage(config, number, 1 if number == 2 or dilation > 1 else 2, dilation))
        for frozen in list(self.children())[: config.TRAIN.FREEZE_AT]:
            frozen.requires_grad_(False)

    def forward(self, pixels: Tensor) -> dict[int, Tensor]:
        """Each stage's output, by its number."""
        x = self.kernels.max_pool(self.stem(pixels))
        outputs = {}
        for number in self.numbers:
            x = outputs[number] = self.get_submodule(f"res{number}")(x)
        return outputs
