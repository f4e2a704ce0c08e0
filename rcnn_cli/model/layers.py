"""The layers that every part is made of.

Weights are float32. A layer computes in the type of its input, so the caller chooses the precision by what it feeds.
"""

import math
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rcnn_cli.config.model_schema import GroupNormConfig
from rcnn_cli.messages import InputError
from rcnn_cli.ops.conv import Geometry, Layer, finish, fold
from rcnn_cli.ops.kernels import PLAIN

Init = Callable[[Tensor], object]
Norm = GroupNormConfig | Literal["frozen"] | None


class KernelModule(nn.Module):
    """A module that calls kernels. `Detector.with_kernels` swaps in faster ones."""

    kernels = PLAIN


def is_hooked(module: nn.Module) -> bool:
    """Whether a forward hook waits on `module` or inside it.

    A part's faster form reads its layers' weights without calling the layers, so a hooked part runs its plain form.
    """
    return any(layer._forward_hooks or layer._forward_pre_hooks for layer in module.modules())


def xavier(weight: Tensor) -> None:
    """Xavier initialisation as Caffe2 has it, scaled by the fan-in alone."""
    bound = math.sqrt(3 / weight[0].numel())
    nn.init.uniform_(weight, -bound, bound)


def msra(weight: Tensor) -> None:
    """He initialisation, scaled by the fan-out."""
    nn.init.normal_(weight, std=math.sqrt(2 * weight.shape[1] / weight.numel()))


def normal(std: float) -> Init:
    return lambda weight: nn.init.normal_(weight, std=std)


class Conv(KernelModule):
    """A convolution, then a bias or a norm, then an optional skip connection and ReLU.

    Batch norm cannot learn from two images, so a detector freezes it into a scale and a bias for each channel. The
    scale is multiplied into the weights, which are far smaller than the feature map.
    """

    scale: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        norm: Norm = None,
        *,
        relu: bool = False,
        init: Init = xavier,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
    ) -> None:
        super().__init__()
        weight = torch.empty(outputs, inputs // groups, size, size)
        init(weight)
        self.weight = nn.Parameter(weight.contiguous(memory_format=torch.channels_last))
        self.relu = relu
        padding = dilation * (size // 2)
        self.geometry = Geometry((stride, stride), (padding, padding), (dilation, dilation), groups)
        self.norm = _group_norm(outputs, norm) if isinstance(norm, GroupNormConfig) else None
        self.register_buffer("scale", torch.ones(outputs) if norm == "frozen" else None)
        if norm is None:
            self.bias = nn.Parameter(torch.zeros(outputs))
        else:
            self.register_buffer("bias", torch.zeros(outputs) if norm == "frozen" else None)

    def folded_weight(self, dtype: torch.dtype) -> Tensor:
        return self.weight.to(dtype) if self.scale is None else fold(self.weight, self.scale, dtype)

    def folded(self, dtype: torch.dtype) -> Layer:
        """For a kernel that does the work of several layers. A layer with GroupNorm has no such form."""
        assert self.bias is not None
        return Layer(self.folded_weight(dtype), self.bias, self.geometry)

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        weight = self.folded_weight(x.dtype)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if self.norm is None:
            return self.kernels.conv(x, weight, bias, self.geometry, skip, self.relu)
        return finish(self.norm(self.kernels.conv(x, weight, None, self.geometry, None, False)), skip, self.relu)

    def fuse(self, dtype: torch.dtype) -> None:
        """Fold and convert once and for all, for a model that will learn no more."""
        self.weight = nn.Parameter(self.folded_weight(dtype), requires_grad=False)
        self.scale = None


class GroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight.to(input.dtype), self.bias.to(input.dtype), self.eps)


def _group_norm(channels: int, options: GroupNormConfig) -> GroupNorm:
    key = "NUM_GROUPS" if options.NUM_GROUPS > 0 else "DIM_PER_GP"
    divisor = getattr(options, key)
    if channels % divisor:
        raise InputError(f"GROUP_NORM.{key} ({divisor}) must divide every layer's channels, and one has {channels}.")
    return GroupNorm(divisor if key == "NUM_GROUPS" else channels // divisor, channels, options.EPSILON)


class Linear(KernelModule):
    def __init__(self, inputs: int, outputs: int, init: Init | None) -> None:
        """With no `init`, it starts as `nn.Linear` does."""
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))
        if init is not None:
            init(self.weight)
            return
        for parameter in (self.weight, self.bias):
            nn.init.uniform_(parameter, -(inputs**-0.5), inputs**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.weight.to(x.dtype), self.bias.to(x.dtype))


class Upsample(KernelModule):
    """A transposed convolution of stride 2, which doubles a map's height and width."""

    def __init__(self, inputs: int, outputs: int, init: Init, size: int = 2) -> None:
        super().__init__()
        layer = nn.ConvTranspose2d(inputs, outputs, size, stride=2)
        init(layer.weight)
        self.weight, self.bias = layer.weight, nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        padding = self.weight.shape[2] // 2 - 1
        return F.conv_transpose2d(x, self.weight.to(x.dtype), self.bias.to(x.dtype), stride=2, padding=padding)

    def as_product(self, x: Tensor) -> Tensor:
        """For a size of 2, the same from one product that turns each cell into four: [N, H, W, 2 * 2 * outputs]."""
        matrix = self.weight.permute(2, 3, 1, 0).flatten(0, 2).to(x.dtype)
        return self.kernels.linear(x.permute(0, 2, 3, 1), matrix, self.bias.repeat(4).to(x.dtype))


def conv_stack(
    inputs: int, width: int, count: int, norm: Norm, init: Init, dilation: int = 1, size: int = 3
) -> nn.Sequential:
    """`count` convolutions of `size` x `size`, each with a ReLU."""
    return nn.Sequential(
        *(
            Conv(width if index else inputs, width, size, norm, relu=True, init=init, dilation=dilation)
            for index in range(count)
        )
    )


def by_anchor(maps: list[Tensor], width: int) -> Tensor:
    """Each level's predictions [B, anchors_per_cell * width, H, W] as [B, A, width], in the order of the anchors."""
    by_cell = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], 1)
    return torch.flatten(by_cell.unflatten(2, (-1, width)), 1, 2)
