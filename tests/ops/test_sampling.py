"""Samples of a fixed shape, drawn by hashing."""

import pytest
import torch

from rcnn_cli.ops.sampling import random_keys, sample


def test_sampling_puts_foreground_first_and_marks_what_it_cannot_fill():
    foreground, background = torch.tensor([[[1, 1, 1, 0, 0, 0]], [[0, 0, 0, 0, 1, 0]]]).bool()
    drawn = sample(foreground, background, torch.tensor([[5, 1, 7, 9, 2, 8]]), count=4, max_foreground=2)
    assert drawn.indices[drawn.valid].tolist() == [2, 0, 4]
    assert drawn.is_foreground.tolist() == [[True, True, False, False]]


@pytest.mark.parametrize("spacing", [1, 15, 15 << 14])
def test_every_candidate_and_pair_is_drawn_equally_often(spacing):
    """Neighbouring ids and consecutive seeds are the hard case for a hash."""
    trials, count, taken = 20_000, 40, 8
    keys = random_keys(torch.arange(count) * spacing, torch.arange(trials))
    drawn = torch.zeros(trials, count).scatter_(1, keys.topk(taken).indices, 1)
    together = drawn.T @ drawn
    rng = torch.full((count, count), taken * (taken - 1) / count / (count - 1)).fill_diagonal_(taken / count)
    deviations = (together - trials * rng) / (trials * rng * (1 - rng)).sqrt()
    assert deviations.abs().max() < 4.5
    assert 0.85 < deviations.std() < 1.15
