"""Making random draws repeatable without disturbing the program that called us."""

import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_INITIALISERS = (torch.nn.init.uniform_, torch.nn.init.normal_, torch.nn.init.kaiming_uniform_)
_DRAWS_OF_TIMM = (torch.Tensor.uniform_, torch.Tensor.erfinv_)
_LOCKS: "dict[int, threading.RLock]" = {}  # by process, since a forked worker may inherit one that is held


class InitialisingFrom(TorchFunctionMode):
    """Within, this thread's layers draw their first weights from a private generator.

    With no `seed` they start at zero, which saves time when they are about to be loaded.
    """

    def __init__(self, seed: int | None) -> None:
        super().__init__()
        self.generator = None if seed is None else torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.generator is None and func in _INITIALISERS + _DRAWS_OF_TIMM:
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        if func not in _INITIALISERS:
            return func(*args, **kwargs or {})
        is_ours = kwargs["tensor"].is_cpu and not kwargs.get("generator")
        return func(*args, **kwargs | ({"generator": self.generator} if is_ours else {}))


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """For other people's code, which draws from the global generators of PyTorch, NumPy and `random`.

    Within, they start from `seed`, and so does that of a GPU `device`. Afterwards they are put back.
    """
    gpus = [device.index] if device is not None and device.type == "cuda" else []
    with _LOCKS.setdefault(os.getpid(), threading.RLock()), torch.random.fork_rng(devices=gpus):
        of_python, of_numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
            generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        try:
            yield
        finally:
            random.setstate(of_python)
            np.random.set_state(of_numpy)  # noqa: NPY002
