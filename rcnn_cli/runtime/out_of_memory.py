"""Recognising out-of-memory errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rcnn_cli.messages import RunError, first_line

_NO_MEMORY = "can't allocate memory|out of memory|STATUS_ALLOC_FAILED"
_NO_ENGINE = "unable to find an engine"  # cuDNN says this both when it has no room and when it has no algorithm


class OutOfMemory(RunError):
    """Memory ran out, and the work cannot be split into smaller pieces."""


def out_of_memory_or_raise(error: RuntimeError | MemoryError) -> str:
    """Return a line to show the user if `error` means that memory ran out. Otherwise raise `error` again."""
    said = first_line(error)
    if _NO_ENGINE in said:
        return f"cuDNN said: {said}. If memory is not short, try --plain."
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or re.search(_NO_MEMORY, str(error)):
        return f"PyTorch said: {said or 'out of memory'}"
    raise error


@contextmanager
def advising_on_oom(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        raise OutOfMemory(f"{advice}\n{out_of_memory_or_raise(error)}") from None
