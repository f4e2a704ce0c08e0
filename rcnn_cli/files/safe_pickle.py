"""Reading Detectron's pickles without running them.

A pickle is a program that may call any function it names. This loader knows only the few that rebuild arrays and
plain containers.
"""

import collections
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from rcnn_cli.messages import InputError


def _latin1(text: str, encoding: str) -> bytes:
    return text.encode("latin1")


class _Dtype:
    """Stands in for `np.dtype`, whose pickled state could declare raw bytes to be object pointers."""

    def __init__(self, code: str) -> None:
        self.plain = np.dtype(code)
        if self.plain.kind not in "biufSU":
            raise pickle.UnpicklingError(f"it holds an array of type {code}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.plain = self.plain.newbyteorder(state[1])


class _Array(np.ndarray[Any, Any]):
    def __setstate__(self, state: Any, /) -> None:
        version, shape, dtype, is_fortran, content = state
        super().__setstate__((version, shape, dtype.plain, is_fortran, content))


def _from_buffer(content: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> np.ndarray[Any, Any]:
    return np.frombuffer(content, dtype.plain).reshape(shape, order=order).view(_Array)


def _scalar(dtype: _Dtype, content: bytes | str) -> object:
    return np.frombuffer(content.encode("latin1") if isinstance(content, str) else content, dtype.plain)[0].item()


_ALLOWED = {
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("_codecs", "encode"): _latin1,
    ("builtins", "bytes"): lambda: b"",
    ("__builtin__", "bytes"): lambda: b"",
    **{
        (module, name): lambda *parts: "/".join(parts)
        for module in ("pathlib", "pathlib._local")
        for name in ("Path", "PosixPath", "WindowsPath")
    },
    ("numpy", "ndarray"): None,  # only ever an argument of _reconstruct
    ("numpy", "dtype"): lambda code, *_: _Dtype(code),
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: _Array(0),
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in _ALLOWED:
            raise pickle.UnpicklingError(f"it would run {module}.{name}, and only arrays and plain containers are read")
        return _ALLOWED[key]


def read_pickle(path: Path) -> object:
    try:
        with path.open("rb") as file:
            return _Unpickler(file, encoding="latin1").load()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"{path} is cut off, or is not a pickle of arrays: {error}.") from error
