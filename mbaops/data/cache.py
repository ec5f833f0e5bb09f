"""Decoded samples kept in an unnamed temporary file, since decoding costs more than all else."""

import pickle
import shutil
import tempfile
import threading
from contextlib import suppress

import numpy as np

from mbaops.data.options import ExifPolicy
from mbaops.data.rasters import Raster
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
        self._places: dict[Sample, tuple[int, int]] = {}

    def read(self, sample: Sample, exif: ExifPolicy) -> tuple[Raster, np.ndarray]:
        """As `Sample.read`."""
        if sample not in self._places:
            decoded = sample.read(exif)
            if self._end < self._limit:
                with self._lock:
                    self._store(sample, pickle.dumps(decoded, protocol=5))
            return decoded
        offset, size = self._places[sample]
        with self._lock:
            self._file.seek(offset)
            content = self._file.read(size)
        return pickle.loads(content)  # the file has no name, so only this object wrote to it

    def close(self) -> None:
        self._file.close()

    def _store(self, sample: Sample, content: bytes) -> None:
        with suppress(OSError):
            self._file.seek(self._end)
            if self._end + len(content) <= self._limit and self._file.write(content) == len(
                content
            ):
                self._places[sample] = self._end, len(content)
                self._end += len(content)
                return
        self._limit = 0
