"""NMS in Triton, for every list of boxes in one launch and with no host synchronisation.

The reference implementation is `nms` in ops/nms.py.
"""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from rcnn_cli.ops.fast.matching_triton import load_boxes, shared_and_union

BLOCK, WARPS = 64, 16


@triton.jit
def _excess(a: tl.tuple, b: tl.tuple, limit: tl.tensor, half_step: tl.tensor) -> tl.tensor:
    """Return a value that is positive exactly where the boxes' IoU, rounded to float32, is above `limit`.

    This avoids a division, which would double the work. The quotient rounds to above the limit when it exceeds it by
    more than `half_step`, half the gap to the next float32.
    """
    shared, union = shared_and_union(a, b)
    return tl.fma(-limit, union, shared) - half_step * union


@triton.jit(do_not_specialize=["count"])
def nms_kernel(
    boxes: tl.tensor,
    valid: tl.tensor,
    keep: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    half_step: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program runs NMS on one list, a block at a time.

    In each tile of overlaps, the columns are the boxes being decided, and the rows are those that may suppress them.
    """
    first = tl.program_id(0).to(tl.int64) * count
    boxes, valid, keep = boxes + first * 4, valid + first, keep + first
    offsets = tl.arange(0, BLOCK)
    for start in range(0, count, BLOCK):
        places = start + offsets
        standing = tl.load(valid + places, places < count, 0).to(tl.int32)
        if tl.max(standing) > 0:  # most of a class's list is under the score threshold
            columns = load_boxes(boxes, places[None, :], standing[None, :] > 0)
            worst = tl.zeros((BLOCK, BLOCK), tl.float32)
            for earlier in range(0, start, BLOCK):
                rows = (earlier + offsets)[:, None]
                survivors = load_boxes(boxes, rows, tl.load(keep + rows) != 0)
                worst = tl.maximum(worst, _excess(survivors, columns, limit, half_step))
            standing = tl.where(tl.max(worst, 0) > 0, 0, standing)

            # Within the block, guess that all survive and correct the guess until it holds. Round n fixes at least
            # box n, and the only guess that holds is the greedy answer.
            excess = _excess(load_boxes(boxes, places[:, None], standing[:, None] > 0), columns, limit, half_step)
            beats = ((excess > 0) & (offsets[:, None] < offsets[None, :])).to(tl.int32)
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
        float(np.spacing(np.float32(limit))) / 2,
        BLOCK,
        num_warps=WARPS,
        num_stages=1,
        enable_fp_fusion=False,
    )
    return keep
