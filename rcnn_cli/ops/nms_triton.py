"""`nms.nms` in Triton: every list in one launch, and no wait for the host."""

import triton
import triton.language as tl
from torch import Tensor

from rcnn_cli.ops.matching_triton import box_iou, load_boxes

BLOCK, WARPS = 64, 8


@triton.jit(do_not_specialize=["count"])
def nms_kernel(
    boxes: tl.tensor, valid: tl.tensor, keep: tl.tensor, count: tl.tensor, limit: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One program settles one list, a block at a time. A box is a column, and the boxes that may beat it are rows."""
    first = tl.program_id(0).to(tl.int64) * count
    boxes, valid, keep = boxes + first * 4, valid + first, keep + first
    offsets = tl.arange(0, BLOCK)
    for start in range(0, count, BLOCK):
        places = start + offsets
        standing = tl.load(valid + places, places < count, 0).to(tl.int32)
        if tl.max(standing) > 0:  # most of a class's list is under the score threshold
            columns = load_boxes(boxes, places[None, :], standing[None, :] > 0)
            worst = tl.zeros((BLOCK, BLOCK), tl.float32)
            for settled in range(0, start, BLOCK):
                rows = (settled + offsets)[:, None]
                worst = tl.maximum(worst, box_iou(load_boxes(boxes, rows, tl.load(keep + rows) != 0), columns))
            standing = tl.where(tl.max(worst, 0) > limit, 0, standing)

            # Within the block, guess that all survive and correct the guess until it holds. Round n fixes at least
            # box n, and the only guess that holds is the greedy answer.
            overlap = box_iou(load_boxes(boxes, places[:, None], standing[:, None] > 0), columns)
            beats = ((overlap > limit) & (offsets[:, None] < offsets[None, :])).to(tl.int32)
            guess, wrong = standing, tl.max(beats)
            while wrong > 0:
                corrected = tl.where(tl.max(beats * guess[:, None], 0) > 0, 0, standing)
                guess, wrong = corrected, tl.max(corrected ^ guess)
            standing = guess
        tl.store(keep + places, standing > 0, places < count)
        tl.debug_barrier()  # other threads read these in the next round


def nms(boxes: Tensor, valid: Tensor, limit: float) -> Tensor:
    keep, count = valid.new_empty(valid.shape), valid.shape[-1]
    launch = nms_kernel[(valid.numel() // count,)]
    launch(
        boxes.contiguous(),
        valid.contiguous(),
        keep,
        count,
        limit,
        BLOCK,
        num_warps=WARPS,
        num_stages=1,
        enable_fp_fusion=False,
    )
    return keep
