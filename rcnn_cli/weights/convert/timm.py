"""A classifier of timm's as the weights of a backbone."""

import re

from rcnn_cli.messages import InputError, first_few
from rcnn_cli.model.backbone.timm import TimmBackbone
from rcnn_cli.model.seeding import seeded
from rcnn_cli.weights.types import Tensors, Weights

# These load into our own ResNet, which has the fused kernels.
_RESNETS = re.compile(r"((tv|ig|ssl|swsl)_)?(resnet(18|34|50|101|152)|resnext(50|101)_\d+x\d+d|wide_resnet(50|101)_2)")


def timm_name_of(source: str) -> str:
    """The network that an address on the hub names, unless it is one of our ResNets. Otherwise empty."""
    named = re.match(r"hf://timm/([^/]+)", source)
    return named[1] if named and not _RESNETS.fullmatch(named[1].partition(".")[0]) else ""


def from_timm(source: str, name: str, classifier: Tensors) -> Weights:
    """timm itself loads them, since it knows how each family's files have changed.

    It leaves a layer that the file lacks as it was drawn, with no error. Such a layer shows by depending on the seed.
    """
    backbone, twin = (_loaded(name, classifier, seed) for seed in (0, 1))
    pairs = zip(backbone.net.named_parameters(), twin.net.parameters())
    if lacking := [key for (key, ours), theirs in pairs if not ours.allclose(theirs, 0, 0, equal_nan=True)]:
        raise InputError(f"{source} is not timm's {name}: it has no weights for {first_few(lacking)}.")
    tensors = {f"body.{key}": tensor for key, tensor in backbone.state_dict().items()}
    return Weights(source, "timm", tensors, {"MODEL.CONV_BODY": f"timm/{name}", **backbone.preprocessing()})


def _loaded(name: str, classifier: Tensors, seed: int) -> TimmBackbone:
    with seeded(seed):
        return TimmBackbone.create(name, dict(classifier))
