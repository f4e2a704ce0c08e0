"""The loss functions, against torchvision's and hand arithmetic."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.ops import generalized_box_iou_loss

from rcnn_cli.model.losses import class_loss, giou_loss, group_mean
from rcnn_cli.ops.focal_loss import focal_loss
from tests.support import (
    with_gradients,
)


@given(st.integers(0, 10_000))
def test_the_giou_loss_and_its_gradient_are_torchvisions(seed):
    torch.manual_seed(seed)
    corners, counted = torch.rand(2, 3, 9, 2) * 40, torch.rand(3, 9) < 0.7
    boxes, targets = torch.cat([corners, corners + 1 + torch.rand_like(corners) * 30], -1)
    boxes.requires_grad_()
    losses = giou_loss(boxes, targets, counted), (generalized_box_iou_loss(boxes, targets) * counted).sum(1)
    assert_close(*([loss, *torch.autograd.grad(loss.sum(), boxes)] for loss in losses))


def test_an_unsure_label_shares_its_weight_with_the_background():
    logits, labels, soft_label = torch.randn(1, 3, 3), torch.tensor([[2, 0, 1]]), torch.tensor([[0.75, 0.3, 1]])
    expected = F.cross_entropy(logits[0, :2], torch.tensor([[0.25, 0, 0.75], [1, 0, 0]]), reduction="sum")
    assert_close(class_loss(logits, labels, soft_label, torch.tensor([[True, True, False]])), expected[None])


def test_focal_loss_equals_torchvisions():
    logits, labels, counted = torch.randn(2, 30, 4) * 3, torch.randint(5, (2, 30)), torch.rand(2, 30) < 0.8

    def theirs(logits):
        each = torchvision.ops.sigmoid_focal_loss(logits, F.one_hot(labels, 5)[..., 1:].float(), 0.3, 1.5)
        return (each.sum(2) * counted).sum(1)

    ours = with_gradients(lambda logits: focal_loss(logits, labels, counted, 0.3, 1.5), logits)
    assert_close(ours, with_gradients(theirs, logits), atol=1e-4, rtol=1e-4)


def test_losses_are_normalised_within_each_group():
    sums, counts = torch.tensor([1.0, 3, 6, 0, 0, 0]), torch.tensor([1, 1, 2, 1, 0, 0])
    assert group_mean(sums, counts, 2).item() == pytest.approx((4 / 2 + 6 / 3 + 0) / 3)
