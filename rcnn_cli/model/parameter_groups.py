"""Which parameters learn at which rate, and with how much weight decay."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from rcnn_cli.config.schema import Config
from rcnn_cli.model.backbone.interface import Backbone

BODY = ("body.", "box_head.trunk.res5.")  # the names of the layers that a classifier's weights fill


class ParameterGroup(NamedTuple):
    parameters: Iterable[nn.Parameter]
    lr_factor: float  # on the schedule's learning rate
    weight_decay: float


def default_groups(model: nn.Module, body: Backbone, config: Config) -> list[ParameterGroup]:
    """Group the weights, the norms' scales and the biases, each in the body and outside it."""
    solver, conventions = config.SOLVER, config.conventions
    norms = {layer.weight for layer in model.modules() if isinstance(layer, nn.GroupNorm)}
    groups = []
    for in_body, factor in ((True, solver.BODY_LR_FACTOR), (False, 1)):
        named = {name: each for name, each in model.named_parameters() if name.startswith(BODY) == in_body}
        biases = [each for name, each in named.items() if name.endswith(".bias")]
        groups += [
            ParameterGroup(list(named.values()), factor, solver.WEIGHT_DECAY),
            ParameterGroup([each for each in named.values() if each in norms], factor, solver.WEIGHT_DECAY_GN),
            ParameterGroup(biases, factor * conventions.bias_rate, solver.WEIGHT_DECAY * conventions.bias_decay),
        ]
    groups.append(ParameterGroup(body.undecayed_parameters(), solver.BODY_LR_FACTOR, 0))
    return groups if solver.LAYER_DECAY == 1 else _with_layerwise_decay(groups, body.blocks(), solver.LAYER_DECAY)


def group_index_of(groups: list[ParameterGroup]) -> dict[nn.Parameter, int]:
    """For each parameter, the index of the group that it follows: the last that has it."""
    return {parameter: index for index, group in enumerate(groups) for parameter in group.parameters}


def _with_layerwise_decay(
    groups: list[ParameterGroup], blocks: list[list[nn.Parameter]], decay: float
) -> list[ParameterGroup]:
    """Layer-wise decay of the rate (Clark et al. 2020): what the early `blocks` know suits any data."""
    group_of = group_index_of(groups)
    return groups + [
        ParameterGroup(members, group.lr_factor * decay**above, group.weight_decay)
        for above, block in enumerate(reversed(blocks))
        for index, group in enumerate(groups)
        if (members := [parameter for parameter in block if group_of[parameter] == index])
    ]
