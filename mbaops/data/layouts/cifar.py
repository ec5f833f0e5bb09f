"""The official CIFAR-100 archive for Python, packed or unpacked, read without running its code."""

import io
import pickle
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from mbaops.data.class_files import ClassEntry
from mbaops.data.layouts.layout import Layout
from mbaops.data.samples import Sample
from mbaops.errors import InputError

MAX_PART_BYTES = 2**30
_PARTS = ("meta", "train", "test")
_ARCHIVE = "cifar-100-python.tar.gz"


def recognise(path: Path) -> Layout | None:
    if (path / _ARCHIVE).is_file():
        path = path / _ARCHIVE
    is_archive = path.is_file() and path.name.endswith((".tar.gz", ".tgz", ".tar"))
    if not is_archive and not all((path / part).is_file() for part in _PARTS):
        return None
    try:
        parts = _unpack(path) if is_archive else {p: _load((path / p).read_bytes()) for p in _PARTS}
        classes = [ClassEntry(_text(name)) for name in parts["meta"]["fine_label_names"]]
        splits = {split: _samples(split, parts[split]) for split in ("train", "test")}
    except (
        *(pickle.UnpicklingError, tarfile.TarError, zlib.error, EOFError, OSError),
        *(AttributeError, LookupError, TypeError, ValueError),
    ) as error:
        raise InputError(
            f"{path}: not an intact CIFAR-100 archive for Python ({error}); "
            "any other archive must be unpacked first"
        ) from error
    sources = {path} if is_archive else {path / part for part in _PARTS}
    return Layout("CIFAR-100", path, splits, "classification", classes, sources=sources)


class _Inert:
    """Takes the place of NumPy's constructors in a pickle, and only records what they are given."""

    def __init__(self, *arguments: Any) -> None:
        self.values = arguments

    def __setstate__(self, state: Any) -> None:
        self.values = tuple(state)


class _DataOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_array = name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if is_array and module.split(".")[0] == "numpy":
            return _Inert
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _encoding: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _load(content: bytes) -> dict[str, Any]:
    values = _DataOnlyUnpickler(io.BytesIO(content), encoding="bytes").load()
    return {_text(key): value for key, value in values.items()}


def _unpack(path: Path) -> dict[str, dict[str, Any]]:
    parts = {}
    with tarfile.open(path, "r:*") as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if member.size > MAX_PART_BYTES:
                raise ValueError(f"{member.name} is over the limit of {MAX_PART_BYTES >> 20} MB")
            if name in _PARTS and member.isfile() and (file := archive.extractfile(member)):
                parts[name] = _load(file.read())
    return parts


def _samples(split: str, part: dict[str, Any]) -> list[Sample]:
    buffers = [value for value in part["data"].values if isinstance(value, bytes | bytearray)]
    images = np.frombuffer(buffers[-1], np.uint8).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return [
        Sample(f"{split}/{index}", image, int(label))
        for index, (image, label) in enumerate(zip(images, part["fine_labels"], strict=True))
    ]


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value
