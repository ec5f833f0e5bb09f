"""The file that keeps the verdicts of tuning and of first use.

There is one for each kind of processor or GPU and each set of versions. Reading never fails: a file
that is missing or damaged counts as empty.
"""

import hashlib
import json
import os
import platform
from functools import cache
from pathlib import Path

import torch

from mbaops import _compat, native
from mbaops.atomic import write_file
from mbaops.selection.hardware import Hardware

#: A candidate's name by op and class of shapes.
Verdicts = dict[str, dict[str, str]]

#: The verdicts in force, by hardware and device index.
loaded: dict[tuple[Hardware, int], Verdicts] = {}


@cache
def _name_of(device_index: int) -> str:
    # Once a kernel has faulted, CUDA answers no more, and the fault has yet to be recorded.
    return torch.cuda.get_device_name(device_index) if device_index >= 0 else native.processor()


def path_of(hardware: Hardware, device_index: int) -> Path:
    """The file for this hardware and for these versions of mbaops and torch."""
    versions = [native._C.version, torch.__version__]
    if hardware.name == "cuda":
        # A kernel's check holds only for the machine code that ran, which the driver may compile.
        library = Path(native.backends["cuda" if device_index >= 0 else "cpu"].path).stat()
        versions += [library.st_size, int(library.st_mtime), native._C.driver_version()]
    facts = _name_of(device_index), platform.machine(), hardware, *versions
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    folder = os.environ.get("MBAOPS_TUNING_DIR") or Path(torch.hub.get_dir(), "mbaops")
    return Path(folder, f"{hardware.name}-{digest}.json")


def _read(hardware: Hardware, device_index: int) -> Verdicts:
    try:
        path = path_of(hardware, device_index)
        found = json.loads(path.read_bytes()) if path.is_file() else {}
        return {op: {key: str(name) for key, name in found[op].items()} for op in found}
    except Exception:
        return {}


def in_force(hardware: Hardware, device_index: int) -> Verdicts:
    """The verdicts for a device, which are read from its file the first time."""
    if (hardware, device_index) not in loaded:
        loaded[hardware, device_index] = _read(hardware, device_index)
    return loaded[hardware, device_index]


@_compat.run_while_tracing
def has_verdicts(op: str, device_index: int, *hardware: object) -> bool:
    """Whether any class of an op's shapes has been timed. It takes the fields of a `Hardware`."""
    return bool(in_force(Hardware._make(hardware), device_index).get(op))


@_compat.run_while_tracing
def verdict(op: str, shape_class: str, device_index: int, *hardware: object) -> str:
    """The fastest candidate for a class of shapes, or an empty string if it was not timed."""
    return in_force(Hardware._make(hardware), device_index)[op].get(shape_class, "")


def store(hardware: Hardware, device_index: int, verdicts: Verdicts) -> Path:
    """Adds verdicts to those in the file, and returns its path. May raise OSError.

    The file is replaced whole, so processes that share it never read half of it.
    """
    merged = _read(hardware, device_index)
    for op, names in list(verdicts.items()):
        merged.setdefault(op, {}).update(names)
    path = path_of(hardware, device_index)
    write_file(path, json.dumps(merged, indent=1, sort_keys=True) + "\n", durable=False)
    return path
