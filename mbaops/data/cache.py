"""Decoded samples kept in an unnamed temporary file, since decoding costs more than all else."""

import shutil
import tempfile
import threading

import numpy as np

from mbaops.data.options import ExifPolicy
from mbaops.data.samples import Sample

MAX_BYTES = 2 * 2**30


class DecodedCache:
    """Decodes each sample once, until 2 GB or a tenth of the free space are taken.

    Threads may share a cache, but processes may not.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        self._limit = min(MAX_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 10)
        self._end = 0
        self._places: dict[Sample, tuple[int, list[tuple[tuple[int, ...], np.dtype]]]] = {}

    def read(self, sample: Sample, exif: ExifPolicy) -> tuple[np.ndarray, np.ndarray]:
        """As `Sample.read`."""
        if sample not in self._places:
            arrays = sample.read(exif)
            with self._lock:
                self._store(sample, arrays)
            return arrays
        offset, forms = self._places[sample]
        image, values = (np.empty(shape, dtype) for shape, dtype in forms)
        with self._lock:
            self._file.seek(offset)
            for array in (image, values):
                self._file.readinto(array.data)
        return image, values

    def close(self) -> None:
        self._file.close()

    def _store(self, sample: Sample, arrays: tuple[np.ndarray, np.ndarray]) -> None:
        size = sum(array.nbytes for array in arrays)
        if self._end + size > self._limit:
            return
        try:
            self._file.seek(self._end)
            written = sum(self._file.write(np.ascontiguousarray(array).data) for array in arrays)
        except OSError:
            written = 0
        if written == size:
            self._places[sample] = self._end, [(array.shape, array.dtype) for array in arrays]
            self._end += size
        else:
            self._limit = 0
