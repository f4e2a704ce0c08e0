"""A classifier of timm's as the weights of a backbone."""

import re
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from rcnn_cli.messages import InputError, first_few
from rcnn_cli.model.backbone.timm import TimmBackbone, pixel_statistics_by_tag
from rcnn_cli.model.seeding import seeded
from rcnn_cli.weights.types import Tensors, Weights

# These load into our own ResNet, which has the fused kernels.
_RESNETS = re.compile(r"((tv|ig|ssl|swsl)_)?(resnet(18|34|50|101|152)|resnext(50|101)_\d+x\d+d|wide_resnet(50|101)_2)")
_FED_OTHERWISE = ("resnet34.ra4_e3600_r224_in1k",)  # than by ImageNet's means and deviations, which timm then gives


def timm_name_of(source: str) -> str:
    """The network that an address on the hub names, unless it is one of our ResNets. Otherwise empty."""
    named = re.match(r"hf://timm/([^/]+)", source)
    if not named or (_RESNETS.fullmatch(named[1].partition(".")[0]) and named[1] not in _FED_OTHERWISE):
        return ""
    return named[1]


class _RecordingCopies(TorchFunctionMode):
    """Within, notes each tensor that is copied into, which is how `load_state_dict` fills a network."""

    def __init__(self) -> None:
        super().__init__()
        self.filled: set[Tensor] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_:
            self.filled.add(args[0])
        return func(*args, **kwargs or {})


def from_timm(source: str, name: str, classifier: Tensors) -> Weights:
    """timm itself loads them, since it knows how each family's files have changed.

    It leaves a layer that the file lacks as it was initialised, with no error, so what it fills is watched.
    """
    with seeded(0), _RecordingCopies() as copies:
        backbone = TimmBackbone.create(name, dict(classifier))
    held = backbone.net.state_dict(keep_vars=True)
    if lacking := [key for key, tensor in held.items() if tensor.is_floating_point() and tensor not in copies.filled]:
        raise InputError(f"{source} is not timm's {name}: it has no weights for {first_few(lacking)}.")
    if not timm_name_of(source) and len(set((by_tag := pixel_statistics_by_tag(name)).values())) > 1:
        raise InputError(
            f"timm has weights for {name} that normalise their pixels in different ways, and {source} does not say "
            f"which it is. Give MODEL.CONV_BODY timm/NAME with the tag: one of {', '.join(by_tag)}."
        )
    tensors = {f"body.{key}": tensor for key, tensor in backbone.state_dict().items()}
    return Weights(source, "timm", tensors, {"MODEL.CONV_BODY": f"timm/{name}", **backbone.preprocessing()})
