"""Converting between our tensor layouts and those of other tools: batch norms, `fc6` and the background class."""

import torch
from torch import Tensor

from rcnn_cli.weights.convert.infer_config import count, pooled_channels
from rcnn_cli.weights.convert.key_maps import Table, in_first_stage
from rcnn_cli.weights.types import Tensors

_FC6 = "box_head.trunk.fc6.weight"


def translated(tensors: Tensors, table: Table) -> Tensors:
    """Rename layers by `table`, and cast to float32. A layer that the table lacks keeps its name, and fits no model."""
    split = {name: name.rpartition(".") for name in tensors}
    return {table.get(layer, layer) + dot + part: tensors[name].float() for name, (layer, dot, part) in split.items()}


def renamed(theirs: Tensors, table: Table) -> Tensors:
    """Rename `theirs` to our names. In a C4 detector, res5 moves from the backbone to the box head."""
    ours = translated(theirs, table)
    if count(ours, r"box_head\.classes\.weight") and not count(ours, r"fpn\..*|box_head\.trunk\.fc6\.weight"):
        return with_res5_in_head(ours)
    return ours


def with_res5_in_head(tensors: Tensors) -> Tensors:
    return {name.replace("body.res5.", "box_head.trunk.res5."): tensor for name, tensor in tensors.items()}


def without_statistics(theirs: Tensors) -> Tensors:
    return {name: tensor for name, tensor in theirs.items() if ".norm.running_" not in name}


def _with_statistics(tensors: Tensors) -> list[str]:
    return [name.removesuffix(".norm.running_var") for name in tensors if name.endswith(".norm.running_var")]


def with_whole_norms(theirs: Tensors) -> Tensors:
    """Where a Caffe2 file has a layer's batch norm statistics, rename its scale and bias as parts of that norm."""
    parts = {
        f"{layer}.{part}": f"{layer}.norm.{whole}"
        for layer in _with_statistics(theirs)
        for part, whole in (("scale", "weight"), ("bias", "bias"))
    }
    return {parts.get(name, name): tensor for name, tensor in theirs.items()}


def fold_batch_norms(tensors: Tensors, epsilon: float) -> Tensors:
    """Replace each batch norm's four tensors with the scale and bias that it amounts to when frozen."""
    folded = dict(tensors)
    for layer in _with_statistics(tensors):
        weight, bias, mean, variance = (
            folded.pop(f"{layer}.norm.{part}") for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = weight * (variance + epsilon).rsqrt()
        folded[f"{layer}.scale"] = scale
        folded[f"{layer}.bias"] = bias + (folded.get(f"{layer}.bias", 0) - mean) * scale
    return folded


def unfold_batch_norms(tensors: Tensors, epsilon: float) -> Tensors:
    unfolded = dict(tensors)
    for layer in [name.removesuffix(".scale") for name in tensors if name.endswith(".scale")]:
        scale, bias = unfolded.pop(f"{layer}.scale"), unfolded.pop(f"{layer}.bias")
        parts = {
            "weight": scale,
            "bias": bias,
            "running_mean": torch.zeros_like(scale),
            "running_var": torch.full_like(scale, 1 - epsilon),
        }
        unfolded |= {f"{layer}.norm.{part}": tensor for part, tensor in parts.items()}
    return unfolded


def fc6_to_hwc(tensors: Tensors) -> Tensors:
    """Reorder the inputs of `fc6` from (C, H, W), as other tools flatten a pooled RoI, to our (H, W, C)."""
    return _swap_fc6(tensors, (pooled_channels(tensors), -1)) if _FC6 in tensors else tensors


def fc6_to_chw(tensors: Tensors) -> Tensors:
    return _swap_fc6(tensors, (-1, pooled_channels(tensors))) if _FC6 in tensors else tensors


def _swap_fc6(tensors: Tensors, shape: tuple[int, int]) -> Tensors:
    return {
        name: tensor.unflatten(1, shape).mT.flatten(1) if in_first_stage(name) == _FC6 else tensor
        for name, tensor in tensors.items()
    }


def background_first(tensors: Tensors) -> Tensors:
    """Convert Detectron2's heads to our class order, with the background at index 0.

    Detectron2 puts the background's logit last, and gives it neither a box nor a mask, so those are filled with zeros.
    """

    def after_zeros(rows: Tensor, count: int) -> Tensor:
        return torch.cat([torch.zeros_like(rows[:count]), rows])

    changed = dict(tensors)
    for name, tensor in tensors.items():
        if in_first_stage(name).startswith("box_head.classes."):
            changed[name] = tensor.roll(1, 0)
        elif in_first_stage(name).startswith("box_head.deltas."):
            changed[name] = after_zeros(tensor, 4)
        elif name.startswith("mask_head.logits.") and len(tensor) + 1 == len(tensors["box_head.classes.bias"]):
            changed[name] = after_zeros(tensor, 1)
    return changed
