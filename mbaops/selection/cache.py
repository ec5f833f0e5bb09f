"""The file in which tuning keeps its verdicts, one for each machine and set of versions.

Reading never fails: a file that is missing, damaged or written for other hardware counts as empty.
"""

import hashlib
import json
import os
import platform
from pathlib import Path

import torch

from mbaops import _compat, native
from mbaops.atomic import atomic_write
from mbaops.selection.hardware import Hardware

#: A candidate's name by op and class of shapes.
Verdicts = dict[str, dict[str, str]]

#: The verdicts in force, by `machine_key`.
loaded: dict[str, Verdicts] = {}


def machine_key(hardware: Hardware, device_index: int) -> str:
    """Tells apart the devices, instruction sets and thread counts of one process."""
    return f"{hardware.name} {hardware.architecture} {hardware.threads} {device_index}"


def path_of(hardware: Hardware, device_index: int) -> Path:
    """The file for this hardware and for these versions of mbaops and torch."""
    device = torch.cuda.get_device_name(device_index) if device_index >= 0 else native.processor()
    facts = device, platform.machine(), hardware, native._C.version, torch.__version__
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


@_compat.run_while_tracing
def load(device_index: int, *hardware: object) -> None:
    """Reads the verdicts for a device, given the fields of its `Hardware`, the first time only."""
    facts = Hardware._make(hardware)
    if (key := machine_key(facts, device_index)) not in loaded:
        loaded[key] = _read(facts, device_index)


def store(hardware: Hardware, device_index: int, verdicts: Verdicts) -> Path:
    """Adds verdicts to those in the file, and returns its path. May raise OSError.

    The file is replaced whole, so processes that share it never read half of it.
    """
    merged = _read(hardware, device_index)
    for op, names in verdicts.items():
        merged.setdefault(op, {}).update(names)
    path = path_of(hardware, device_index)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as draft:
        draft.write_text(json.dumps(merged, indent=1, sort_keys=True) + "\n")
    return path
