"""The format of `torch.save` before PyTorch 1.6, which its safe loader has dropped. Many published weights are in it.

It is five pickles: a magic number, a version, facts of the machine, the object, and a list of the storages that its
tensors view. Each of those follows, as an int64 count of numbers and then the numbers.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, BinaryIO

import torch
from torch import Tensor


def _tensor(storage: Tensor, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: object) -> Tensor:
    return storage.as_strided(size, stride, storage.storage_offset() + offset)  # which checks the bounds


_FLOATS = {"Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16}
_INTEGERS = {"Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8}
_KNOWN = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda _rebuild, _type, arguments, _state: _tensor(*arguments),
    **{
        f"{module}.{name}Storage": dtype
        for module in ("torch", "torch.cuda")
        for name, dtype in (_FLOATS | _INTEGERS | {"Bool": torch.bool}).items()
    },
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, stand_in: Callable[[str], Any], storages: dict[str, Tensor]) -> None:
        super().__init__(file, encoding="latin1")
        self.stand_in, self.storages = stand_in, storages

    def find_class(self, module: str, name: str) -> Any:
        whole = f"{module.replace('__builtin__', 'builtins')}.{name}"
        return _KNOWN[whole] if whole in _KNOWN else self.stand_in(whole)

    def persistent_load(self, reference: Any) -> Tensor:
        """Return a storage, or a view of one, uninitialised. `read_legacy` fills it from the end of the file."""
        _, dtype, key, _, count, part = reference
        if key not in self.storages:
            self.storages[key] = torch.empty(count, dtype=dtype)
        return self.storages[key].narrow(0, *(part[1:] if part else (0, count)))


def read_legacy(file: BinaryIO, stand_in: Callable[[str], Any]) -> object:
    """Read a legacy file without importing any name in it.

    `stand_in(name)` supplies a substitute for each pickled global that is not needed to rebuild a tensor.
    """
    storages: dict[str, Tensor] = {}
    *_, content, keys = [_Unpickler(file, stand_in, storages).load() for _ in range(5)]
    if set(keys) != set(storages):
        raise pickle.UnpicklingError("its tensors and their numbers do not match")
    for storage in map(storages.__getitem__, keys):
        count, numbers = file.read(8), file.read(storage.nbytes)
        if (count, len(numbers)) != (len(storage).to_bytes(8, "little"), storage.nbytes):
            raise pickle.UnpicklingError("a tensor lacks some of its numbers")
        storage.view(torch.uint8).numpy().data[:] = numbers
    return content
