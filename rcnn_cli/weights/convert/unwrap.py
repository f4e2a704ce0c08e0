"""Finding the network in a training script's checkpoint, under whatever keys and prefixes it lies."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from rcnn_cli.messages import InputError, counted, first_few, log
from rcnn_cli.weights.types import Tensors

# What DistributedDataParallel, torch.compile, FSDP and activation checkpointing add to a name, at any depth.
_WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# A network is found by one early layer, as torchvision, Detectron2 or Detectron names it. Before that is its prefix.
_LANDMARKS = (
    r"(backbone\.body\.)?layer1\.0\.conv1\.weight",
    r"(backbone\.(bottom_up\.)?)?stem\.conv1\.weight",
    r"(gpu_0/)?conv1_w",
)
_PREFIXED = re.compile(rf"(|.*?\.)({'|'.join(_LANDMARKS)})")
_HEADS = ("rpn.", "roi_heads.", "head.", "proposal_generator.")
_USUAL_KEYS = ("blobs", "model", "state_dict", "model_state_dict")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])|averag", re.IGNORECASE)
_DEEPEST = 32  # dicts within dicts


class _Network(NamedTuple):
    keys: tuple[str, ...]  # the path of keys from the top of the checkpoint to its state dict
    prefix: str
    tensors: Tensors  # without the prefix
    left_out: list[str]  # the names in its state dict that lack the prefix

    def __str__(self) -> str:
        return "/".join(filter(None, [*self.keys, self.prefix.rstrip(".")])) or "the top"

    def rank(self) -> tuple[bool, bool, int, bool]:
        """Return a sort key, lowest best: a detector before a backbone, and trained weights before their average."""
        parts = [*self.keys, *self.prefix.split(".")[:-1]]
        first = _USUAL_KEYS.index(parts[0]) if parts and parts[0] in _USUAL_KEYS else len(_USUAL_KEYS)
        is_detector = any(name.startswith(_HEADS) for name in self.tensors)
        return not is_detector, bool(_AVERAGED.search(str(self))), first, not set(parts) <= set(_USUAL_KEYS)


def unwrapped(content: object, source: str) -> Tensors:
    """Return the network's tensors, under their origin's names.

    If no network is recognised, return the largest state dict.
    """
    state_dicts = dict(_state_dicts(content))
    networks = sorted(
        (network for keys, tensors in state_dicts.items() for network in _networks(keys, tensors)), key=_Network.rank
    )
    if not networks:
        return max(state_dicts.values(), key=len, default={})
    chosen, *others = networks
    if rivals := [other for other in others if other.rank() == chosen.rank() and not _are_equal(other, chosen)]:
        raise InputError(
            f"{source} holds several networks, under {first_few([chosen, *rivals])}. "
            "Save the one that you mean alone, with `torch.save(model.state_dict(), FILE)`."
        )
    if others:
        log.info(f"Of the networks in {source}, this takes the one under {chosen}, and not {first_few(others)}.")
    elif chosen.left_out:
        unread = f"{counted(len(chosen.left_out), 'tensor')} beside it ({first_few(chosen.left_out, 3)})"
        log.info(f"In {source}, this takes the network under {chosen}, and not the {unread}.")
    return chosen.tensors


def _state_dicts(content: object) -> Iterator[tuple[tuple[str, ...], Tensors]]:
    """Yield every container of tensors, with the keys that lead to it.

    Each is visited once, since a pickle may refer to one object many times.
    """
    waiting: deque[tuple[tuple[str, ...], Any]] = deque([((), content)])
    seen = set()
    while waiting:
        keys, node = waiting.popleft()
        if not isinstance(node, dict | list | tuple) or id(node) in seen or len(keys) > _DEEPEST:
            continue
        seen.add(id(node))
        entries = [(str(key), value) for key, value in (node.items() if isinstance(node, dict) else enumerate(node))]
        waiting += [((*keys, key), value) for key, value in entries]
        if tensors := {_WRAPPER.sub("", key): each for key, value in entries if (each := _tensor(value)) is not None}:
            yield keys, tensors


def _tensor(value: object) -> torch.Tensor | None:
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return torch.from_numpy(np.array(value, np.float32))
    return value.detach() if isinstance(value, torch.Tensor) else None


def _networks(keys: tuple[str, ...], tensors: Tensors) -> Iterator[_Network]:
    prefixes = list(dict.fromkeys(found[1] for name in tensors if (found := _PREFIXED.fullmatch(name))))
    for prefix in prefixes:
        inner = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
        own = {
            name: tensor for name, tensor in tensors.items() if name.startswith(prefix) and not name.startswith(inner)
        }
        left_out = [name for name in tensors if name not in own]
        yield _Network(keys, prefix, {name.removeprefix(prefix): tensor for name, tensor in own.items()}, left_out)


def _are_equal(one: _Network, other: _Network) -> bool:
    return one.tensors.keys() == other.tensors.keys() and all(
        torch.equal(tensor, other.tensors[name]) for name, tensor in one.tensors.items()
    )
