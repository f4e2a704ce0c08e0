"""IoU matching in Triton, with no candidates x objects matrix in memory.

The reference implementation is `match` in ops/matching.py.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rcnn_cli.ops.matching import Matches

BLOCK = 1024


@triton.jit
def load_boxes(boxes: tl.tensor, rows: tl.tensor, present: tl.tensor) -> tl.tuple:
    """Load x1, y1, x2 and y2 of the boxes at `rows`. A box that is not `present` loads as zeros."""
    at = boxes + rows * 4
    return (
        tl.load(at, present, 0.0),
        tl.load(at + 1, present, 0.0),
        tl.load(at + 2, present, 0.0),
        tl.load(at + 3, present, 0.0),
    )


@triton.jit
def shared_and_union(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """Return the areas of intersection and union of boxes `a` and `b`.

    They equal those in `boxes.iou` bit for bit if the kernel is launched with enable_fp_fusion=False. Ties and
    thresholds depend on that.
    """
    width = tl.maximum(tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0]), 0.0)
    height = tl.maximum(tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1]), 0.0)
    shared = width * height
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    return shared, tl.maximum(union, 1e-12)


@triton.jit(do_not_specialize=["count", "slots", "image_stride"])
def match_kernel(
    candidates: tl.tensor,
    eligible: tl.tensor,
    gt_boxes: tl.tensor,
    gt_valid: tl.tensor,
    best_iou: tl.tensor,
    gt_index: tl.tensor,
    is_best: tl.tensor,
    gt_iou: tl.tensor,
    count: tl.tensor,
    slots: tl.tensor,
    image_stride: tl.tensor,
    FIND_TIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program holds a block of one image's candidates and loops over its ground-truth boxes.

    The first launch finds the best IoU of each candidate and of each object. The second, with `FIND_TIES`, marks the
    candidates that reach an object's best IoU.
    """
    image = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at, in_range = image * count + rows, rows < count
    mine = load_boxes(candidates + image * image_stride, rows, tl.load(eligible + at, in_range, 0) != 0)
    best, index, tied = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int1)
    for slot in range(slots):
        gt = image * slots + slot
        real = tl.load(gt_valid + gt) != 0
        if real:
            shared, union = shared_and_union(mine, load_boxes(gt_boxes, gt, real))
            overlap = tl.div_rn(shared, union)
            if FIND_TIES:
                tied |= (overlap == tl.load(gt_iou + gt)) & (overlap > 0)
            else:
                # A maximum is the same in any order, so this atomic keeps runs repeatable.
                tl.atomic_max(gt_iou + gt, tl.max(overlap), sem="relaxed")
                index = tl.where(overlap > best, slot, index)
                best = tl.maximum(best, overlap)
    if FIND_TIES:
        tl.store(is_best + at, tied, in_range)
    else:
        tl.store(best_iou + at, best, in_range)
        tl.store(gt_index + at, index, in_range)


def match(candidates: Tensor, eligible: Tensor, gt_boxes: Tensor, gt_valid: Tensor) -> Matches:
    (images, count), slots = eligible.shape, gt_valid.shape[1]
    if not candidates[0].is_contiguous():  # anchors are one list that all images share, and need no copy
        candidates = candidates.contiguous()
    inputs = (candidates, eligible.contiguous(), gt_boxes.contiguous(), gt_valid.contiguous())
    found = Matches(
        iou=gt_boxes.new_empty(images, count),
        gt_index=gt_boxes.new_empty(images, count, dtype=torch.long),
        is_best=eligible.new_empty(images, count),
        gt_iou=gt_boxes.new_zeros(images, slots),
    )
    launch = match_kernel[triton.cdiv(count, BLOCK), images]
    for find_ties in (False, True):
        launch(*inputs, *found, count, slots, candidates.stride(0), find_ties, BLOCK, enable_fp_fusion=False)
    return found
