"""Loads the compiled back ends, and says what is loaded and why.

A device whose library was not built, or does not load, has no back end and runs the references.
"""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mbaops.threads import in_new_thread

if torch.__version__ < "2.10":
    raise ImportError(
        f"mbaops needs torch 2.10 or later, and found {torch.__version__}: "
        "pip install --upgrade torch"
    )

#: Why a device type, "cpu" or "cuda", has no back end.
off_reasons: dict[str, str] = {}

try:
    _C: Any = import_module("mbaops._C")
except ModuleNotFoundError as error:
    raise ImportError(
        f"mbaops' kernels are not built. Build and install them with: "
        f"pip install {Path(__file__).parents[1]}"
    ) from error
except ImportError as error:
    _C = None
    off_reasons = dict.fromkeys(("cpu", "cuda"), str(error))


class Backend(NamedTuple):
    """A loaded library of kernels."""

    #: "cuda", or the instruction set of a CPU library.
    name: str
    #: The raw ops that it implements.
    kernels: frozenset[str]
    path: str
    #: For the CUDA emulator, the architecture that it imitates, such as 90 for sm_90.
    architecture: int = 0
    #: Whether its kernels are checked and timed on first use, as they are on a real GPU.
    on_trial: bool = False


class Probe(NamedTuple):
    """The architecture of the code that a GPU runs, or else why it can run none."""

    architecture: int
    obstacle: str = ""


#: The back end of each device type.
backends: dict[str, Backend] = {}


def library_path(name: str) -> Path:
    """The file of an installed back end, such as ``cpu_avx2`` or ``cuda``."""
    return Path(str(_C.__file__)).with_name(f"libmbaops_{name}.so")


def instruction_sets() -> list[str]:
    """The instruction sets that this processor runs, fastest first."""
    return list(_C.instruction_sets()) if _C else []


def processor() -> str:
    """The processor's model name."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.machine()


def processor_traits() -> tuple[str, bool, tuple[int, int, int]]:
    """The processor's maker, whether it has spare adders, and the bytes of its three caches."""
    return (_C.vendor(), _C.has_spare_adders(), _C.cache_sizes()) if _C else ("", False, (0, 0, 0))


def _attach(path: Path | str, device: str, architecture: int = 0, on_trial: bool = False) -> None:
    library = ctypes.CDLL(str(path))
    if device in backends:
        ctypes.CDLL(backends[device].path).mbaops_detach()
    library.mbaops_attach.restype = ctypes.c_char_p
    kernels = frozenset(library.mbaops_attach(device.upper().encode()).decode().split())
    name = Path(path).stem.partition("mbaops_cpu_")[2] or "cuda"
    backends[device] = Backend(name, kernels, str(path), architecture, on_trial)


def probe(path: str, device_index: int) -> Probe:
    """Has the driver load a kernel of a CUDA library on a device."""
    ask, architecture = ctypes.CDLL(path).mbaops_probe, ctypes.c_int()
    ask.restype = ctypes.c_char_p
    # The call changes its thread's current device.
    error = in_new_thread(lambda: ask(device_index, ctypes.byref(architecture)))
    if error is None:
        return Probe(architecture.value)
    return Probe(0, f"its kernels, built for {_built_for()}, do not load: {error.decode()}")


def _built_for() -> str:
    return f"{_C.cuda_architectures} (CUDA {_C.cuda_version})" if _C.cuda_architectures else "none"


def _choose_instruction_set() -> str:
    usable = instruction_sets()
    chosen = os.environ.get("MBAOPS_ISA") or usable[0]
    if chosen not in usable:
        raise ImportError(f"MBAOPS_ISA is {chosen!r}, but this processor runs {', '.join(usable)}")
    return chosen


def _load(name: str, device: str) -> None:
    try:
        _attach(library_path(name), device, on_trial=device == "cuda")
    except OSError as error:
        off_reasons[device] = f"its library does not load: {error}"


def _load_cuda() -> None:
    """Loads the CUDA kernels without initialising CUDA."""
    if not _C.cuda_architectures:
        off_reasons["cuda"] = f"not built: {_C.cuda_off_reason}"
    elif torch.version.cuda is None:
        off_reasons["cuda"] = f"torch {torch.__version__} has no CUDA"
    else:
        _load("cuda", "cuda")


if _C:
    _load(f"cpu_{_choose_instruction_set()}", "cpu")
    _load_cuda()
instruction_set = backends["cpu"].name if "cpu" in backends else "no kernels"


@contextmanager
def attached(path: Path, architecture: int = 90, on_trial: bool = False) -> Iterator[None]:
    """Runs CPU tensors on another library: that of another instruction set, or the emulator.

    In the emulator, ops make the choices that they make on a GPU of this ``architecture``. With
    ``on_trial`` it also checks and times its kernels on first use.
    """
    previous = backends["cpu"]
    _attach(path, "cpu", 0 if "mbaops_cpu_" in path.stem else architecture, on_trial)
    try:
        yield
    finally:
        _attach(previous.path, "cpu", previous.architecture, previous.on_trial)


def _describe_cuda() -> str:
    if "cuda" in off_reasons:
        return f"off ({off_reasons['cuda']})"
    if not _C.driver_version():
        return "off (no NVIDIA driver)"
    if not torch.cuda.is_available():
        return "off (torch sees no GPU)"
    states = []
    for index in range(torch.cuda.device_count()):
        architecture, obstacle = probe(backends["cuda"].path, index)
        name = torch.cuda.get_device_name(index)
        states.append(
            f"off ({name}: {obstacle})" if obstacle else f"on ({name}, sm_{architecture})"
        )
    return "; ".join(dict.fromkeys(states))


def describe() -> dict[str, str]:
    """The lines of ``mbaops info``."""
    python = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    cpu = (
        f"off ({off_reasons['cpu']})"
        if "cpu" in off_reasons
        else f"on ({torch.get_num_threads()} threads)"
    )
    if not _C:
        versions = {
            "mbaops": metadata.version("mbaops"),
            "python": python,
            "torch": torch.__version__,
        }
        return versions | {"cpu kernels": cpu, "cuda kernels": _describe_cuda()}
    return {
        "mbaops": _C.version,
        "python": python,
        "torch": f"{torch.__version__} (built against {_C.torch_version}, stable ABI)",
        "compiler": _C.compiler,
        "cpu kernels": cpu,
        "instruction set": f"{instruction_set} (usable: {', '.join(instruction_sets())})",
        "cuda kernels": _describe_cuda(),
        "cuda architectures": _built_for(),
    }
