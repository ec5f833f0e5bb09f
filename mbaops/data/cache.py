"""Decoded samples kept in an unnamed temporary file, since decoding costs more than all else."""

import shutil
import tempfile
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import numpy as np

MAX_BYTES = 2 * 2**30
_Key = TypeVar("_Key", bound=Hashable)
Pair = tuple[np.ndarray, np.ndarray]


class DecodedCache(Generic[_Key]):
    """Calls `load` once for each key, until 2 GB or a tenth of the free space are taken."""

    def __init__(self, load: Callable[[_Key], Pair]) -> None:
        self._load = load
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._limit = min(MAX_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 10)
        self._end = 0
        self._places: dict[_Key, tuple[int, list[tuple[tuple[int, ...], np.dtype]]]] = {}

    def __call__(self, key: _Key) -> Pair:
        if key not in self._places:
            arrays = self._load(key)
            self._store(key, arrays)
            return arrays
        offset, forms = self._places[key]
        image, labels = (np.empty(shape, dtype) for shape, dtype in forms)
        self._file.seek(offset)
        for array in (image, labels):
            self._file.readinto(array.data)
        return image, labels

    def close(self) -> None:
        self._file.close()

    def _store(self, key: _Key, arrays: Pair) -> None:
        size = sum(array.nbytes for array in arrays)
        if self._end + size > self._limit:
            return
        try:
            self._file.seek(self._end)
            written = sum(self._file.write(np.ascontiguousarray(array).data) for array in arrays)
        except OSError:
            written = 0
        if written == size:
            self._places[key] = self._end, [(array.shape, array.dtype) for array in arrays]
            self._end += size
        else:
            self._limit = 0
