"""Reading what `torch.save` wrote, without running it.

PyTorch's safe loader refuses any class that it does not know, and training scripts save many beside their weights:
NumPy scores, paths, options. Only the tensors are wanted, so each such class gets a stand-in that does nothing.
"""

import re
import warnings
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from rcnn_cli.files.torch_legacy import read_legacy
from rcnn_cli.messages import InputError, first_few

_OF_PROGRAMS = re.compile(r"subprocess\.|torch\.nn\.(?!modules\.loss\.)")  # classes to refuse: a process, or a model
_NUMPY_VALUE = re.compile(r"numpy\.(dtype|ndarray|random\..*|_?core\.multiarray\.(scalar|_reconstruct))")
_LOWERCASE_CLASS = re.compile(
    r"datetime\..*|collections\.defaultdict|builtins\.(dict|list|tuple|int|float|str|x?range|(frozen)?set|slice)"
    r"|builtins\.(bytes|bytearray|complex)|_codecs\.encode|torch\.device|(numpy|torch)\.(bool|(b?float|u?int)\d+)"
)


class _Value:
    """Stands in for a value that is restored from any kind of state, such as a NumPy array."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _Mapping:
    """Stands in for an object with attributes or items. The safe loader sets items only on a real dict."""

    def __new__(cls, *arguments: object) -> Any:
        is_simple = arguments and all(isinstance(each, str | int) for each in arguments)
        return _Value() if is_simple else OrderedDict()  # a path or an enum may be a dict key, so must be hashable


def _sequence(*_: object) -> list[object]:
    return []


def _stand_in(name: str) -> Any:
    """Return a harmless substitute for the pickled global `name`.

    Return None if it is not plain data, such as `eval`. A file that holds one of those is refused.
    """
    if name == "collections.deque":
        return _sequence
    if _NUMPY_VALUE.fullmatch(name):
        return _Value
    is_class = name.rpartition(".")[2][:1].isupper() and not _OF_PROGRAMS.match(name)
    return _Mapping if is_class or _LOWERCASE_CLASS.fullmatch(name) else None


def read_torch(path: Path) -> object:
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        try:
            return _read_zip(file) if is_zip else read_legacy(file, _allowed_stand_in)
        except _WouldRun as code:
            raise InputError(
                f"{path} holds more than tensors and plain values, and loading that would run {code}. "
                "Save it again with `torch.save(model.state_dict(), FILE)` and no other option."
            ) from code
        except Exception as error:  # a damaged archive can raise nearly anything
            raise InputError(f"{path} is cut off or damaged: {str(error).partition('. ')[0]}.") from error


class _WouldRun(Exception):
    """Loading the file would run code. The message names that code."""


def _allowed_stand_in(name: str) -> Any:
    if not (stand_in := _stand_in(name)):
        raise _WouldRun(name)
    return stand_in


def _read_zip(file: BinaryIO) -> object:
    stand_ins = {}
    with suppress(Exception):  # loading it will tell what is wrong, if anything is
        stand_ins = {name: _stand_in(name) for name in sorted(get_unsafe_globals_in_checkpoint(file))}
    file.seek(0)
    try:
        with safe_globals([_Value, *((stand_in, name) for name, stand_in in stand_ins.items() if stand_in)]):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        if "Weights only load failed" in str(error) or "TorchScript" in str(error):
            refused = [name for name, stand_in in stand_ins.items() if not stand_in]
            raise _WouldRun(first_few(refused, 3) or "code") from error
        raise
