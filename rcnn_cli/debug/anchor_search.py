"""Searching for the anchor sizes and ratios that cover a data set best."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from rcnn_cli.config.architectures import ANCHOR_KEYS, anchor_kind
from rcnn_cli.config.keys import Settings, flatten
from rcnn_cli.config.merge import updated
from rcnn_cli.config.schema import Config
from rcnn_cli.debug.anchor_coverage import Boxes, Reach, cover
from rcnn_cli.debug.anchor_summary import is_matched
from rcnn_cli.model.build import anchor_levels, anchor_rules

_SAMPLE = 2000
_WIDE = (0.05, 0.07, 0.1, 0.14, 0.2, 0.25, 0.33, 0.4, 0.5, 0.65, 0.8)
_TALL = (1.25, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 7.0, 10.0, 14.0, 20.0)
_CLEAR_GAIN = 0.05  # the share of the boxes that one more ratio must bring to the threshold
_MOST_RATIOS = 6


def suggest(boxes: Boxes, config: Config, matched_now: int) -> tuple[Settings, int]:
    """Return the anchor overrides that match the most boxes, and that number as training's matcher counts it.

    The overrides are empty if nothing beats `matched_now`.
    """
    sample = boxes.some(np.random.default_rng(0).permutation(len(boxes.rows))[:_SAMPLE])
    size_key, ratio_key = ANCHOR_KEYS[anchor_kind(config)]
    sizes = _sizes_to_try(config)
    threshold = anchor_rules(config).positive_iou
    start = tuple(flatten(config)[ratio_key])
    ratios = sorted({*_WIDE, 1.0, *_TALL, *start})

    @cache
    def best_ious(size: object) -> dict[float, Tensor]:
        candidate = updated(config, {size_key: size, ratio_key: tuple(ratios[:64])})
        ious = Reach(sample, candidate).best_iou.nan_to_num().amax(1)
        level = anchor_levels(candidate)[0]
        by_ratio = (
            ious.unflatten(1, (len(level.sizes), -1)).amax(1)
            if level.by_size
            else ious.unflatten(1, (-1, len(level.sizes))).amax(2)
        )
        return dict(zip(ratios, by_ratio.T.float().contiguous()))

    def worth(size: object, chosen: Sequence[float]) -> float:
        """The share of boxes matched, with their mean IoU to guide the search where that share is flat."""
        best = torch.stack([best_ious(size).get(ratio, torch.zeros(len(sample.rows))) for ratio in chosen]).amax(0)
        return float((best >= threshold).float().mean() + best.mean() / 4)

    def search(chosen: tuple[float, ...]) -> tuple[float, object, tuple[float, ...]]:
        found = [(size, _climb(chosen, ratios, partial(worth, size))) for size in sizes]
        return max(((worth(size, some), size, some) for size, some in found), key=lambda each: each[0])

    best = search(start)
    while len(best[2]) < _MOST_RATIOS and (wider := search((*best[2], best[2][0])))[0] > best[0] + _CLEAR_GAIN:
        best = wider
    overrides = {size_key: best[1], ratio_key: tuple(sorted(set(best[2])))}
    candidate = updated(config, overrides)
    matched = int(is_matched(cover(boxes, candidate), candidate).sum())
    return (overrides, matched) if matched > matched_now else ({}, matched_now)


def _sizes_to_try(config: Config) -> list[object]:
    """Return candidate values for the config's anchor size key, with the current value first."""
    factors = [2 ** (step / 4) for step in sorted(range(-12, 9), key=abs)]
    if anchor_kind(config) == "RETINANET":
        return [round(config.RETINANET.ANCHOR_SCALE * factor, 2) for factor in factors]
    if anchor_kind(config) == "FPN":
        return [max(1, round(config.FPN.RPN_ANCHOR_START_SIZE * factor)) for factor in factors]
    sizes = config.RPN.SIZES
    middle = float(np.exp(np.log(config.RPN.SIZES).mean()))
    return [
        tuple(max(1, round(factor * middle * (size / middle) ** power)) for size in sizes)
        for power in (1, 0.6, 0.3)
        for factor in factors[::2]
    ]


def _climb(
    chosen: tuple[float, ...], offered: Sequence[float], worth: Callable[[tuple[float, ...]], float]
) -> tuple[float, ...]:
    """Hill-climb: replace one of the `chosen` ratios at a time with an `offered` one, while that raises `worth`."""
    while True:
        nearby = [(*chosen[:place], ratio, *chosen[place + 1 :]) for place in range(len(chosen)) for ratio in offered]
        if worth(better := max(nearby, key=worth)) <= worth(chosen):
            return chosen
        chosen = better
