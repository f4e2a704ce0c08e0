"""The parts of a model that a user passes in from Python: a backbone, and a subclass of the detector."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from rcnn_cli.config.architectures import OWN_BODY
from rcnn_cli.config.merge import Request
from rcnn_cli.messages import InputError
from rcnn_cli.model.backbone.interface import AdaptedBackbone
from rcnn_cli.model.backbone.timm import TimmBackbone
from rcnn_cli.model.detector import Detector
from rcnn_cli.model.seeding import seeded


class OwnParts(NamedTuple):
    """What a user passes in from Python. A config or a weights file never says where to find such code."""

    backbone: AdaptedBackbone | None = None
    detector: type[Detector] | None = None

    def names(self) -> dict[str, str]:
        """The name of each part that is given, for a run and its weights to record."""
        names = {"backbone": self.backbone and self.backbone.name, "detector": getattr(self.detector, "__name__", None)}
        return {role: name for role, name in names.items() if isinstance(name, str)}


NO_OWN_PARTS = OwnParts()


def own_parts(
    backbone: nn.Module | Callable[[], nn.Module] | None, detector: type[Detector] | None, seed: int
) -> OwnParts:
    """A `backbone` that is a module is copied. One that is a class or a function is called, under `seed`."""
    if backbone is None:
        return OwnParts(None, detector)
    if not callable(backbone):
        raise InputError("`backbone` must be a torch module or its class. TRAIN.WEIGHTS hf://timm/NAME takes a name.")
    with seeded(seed):
        net = copy.deepcopy(backbone) if isinstance(backbone, nn.Module) else backbone()
        if not isinstance(net, nn.Module):
            raise InputError(f"`backbone` must give a torch module, not {type(net).__name__}.")
        for name in ("channels", "strides", "pixel_means", "pixel_stds"):  # copying a traced module drops them
            if isinstance(backbone, nn.Module) and hasattr(backbone, name) and not hasattr(net, name):
                setattr(net, name, getattr(backbone, name))
        is_timms = hasattr(getattr(net, "feature_info", None), "reduction")
        net = net.to("cpu", torch.float32)
        adapted = TimmBackbone(net).fitted() if is_timms else AdaptedBackbone(net).checked()
    return OwnParts(adapted, detector)


def with_own_backbone(request: Request, parts: OwnParts) -> Request:
    """`request` with one more layer, which names the backbone and feeds it. The config's download is dropped."""
    if parts.backbone is None:
        return request
    layer = {"MODEL.CONV_BODY": OWN_BODY, **parts.backbone.preprocessing()}
    if "://" in request._replace(cli_overrides={}).build().TRAIN.WEIGHTS:
        layer["TRAIN.WEIGHTS"] = ""
    return request._replace(files=(*request.files, layer))
