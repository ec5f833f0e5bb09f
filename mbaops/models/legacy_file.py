"""Reads the format of `torch.save` before 1.6, which torch 2.16 opens only by running its code.

The file is five pickles: a magic number, a version, facts about the system, the content, and the
keys of the storages. Each storage follows as a 64-bit count and its little-endian values.
"""

import pickle
from collections import OrderedDict
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
# Training checkpoints also hold these, as in a best score or a scheduler. Importing needs none.
_SKIPPED = {
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "_codecs.encode",
    "__builtin__.set",
    "collections.Counter",
    "torch.Size",
    "torch.device",
}


class _View(NamedTuple):
    """Stands for a tensor until its storage is read."""

    storage: tuple[str, int]  # the key, and where this part of it starts
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """Builds only dicts and descriptions of tensors."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if path == "collections.OrderedDict":
            return OrderedDict
        if path in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
            return lambda *fields: _View(*fields[:4])
        if path == "torch._utils._rebuild_parameter":
            return lambda view, *_: view
        if module in ("torch", "torch.cuda") and name in _DTYPES:
            return _DTYPES[name]
        if path in _SKIPPED:
            return type("Skipped", (), dict.fromkeys(("__init__", "__setstate__"), lambda *_: None))
        raise pickle.UnpicklingError(f"GLOBAL {path} is not allowed")

    def persistent_load(self, pid: Any) -> tuple[str, int]:
        _, dtype, key, _, _, part = pid
        self.dtypes[key] = dtype
        return key, part[1] if part else 0


def read_legacy_file(file: IO[bytes]) -> Any:
    """The content, with the tensors in its dicts on the CPU."""
    if _Unpickler(file).load() != _MAGIC:
        raise pickle.UnpicklingError("not written by torch.save")
    _version, _system = _Unpickler(file).load(), _Unpickler(file).load()
    unpickler = _Unpickler(file)
    content, keys = unpickler.load(), _Unpickler(file).load()
    data, start, storages = bytearray(file.read()), 0, {}
    for key in keys:
        count, dtype = int.from_bytes(data[start : start + 8], "little"), unpickler.dtypes[key]
        end = start + 8 + count * dtype.itemsize
        if end > len(data):
            raise EOFError("it ends early")
        values = data[start + 8 : end]
        storages[key] = torch.frombuffer(values, dtype=dtype) if count else torch.empty(0)
        start = end
    return _with_tensors(content, storages)


def _with_tensors(value: Any, storages: dict[str, Tensor]) -> Any:
    if isinstance(value, _View):
        key, start = value.storage
        return storages[key].as_strided(value.size, value.stride, start + value.offset)
    if isinstance(value, dict):
        return {name: _with_tensors(item, storages) for name, item in value.items()}
    return value
