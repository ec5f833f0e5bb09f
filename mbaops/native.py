"""Loads the compiled back ends, and says what is loaded and why."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch

if torch.__version__ < "2.10":
    raise ImportError(
        f"mbaops needs torch 2.10 or later, and found {torch.__version__}: "
        "pip install --upgrade torch"
    )

try:
    _C = import_module("mbaops._C")
except ModuleNotFoundError as error:
    raise ImportError(
        f"mbaops' kernels are not built. Build and install them with: "
        f"pip install {Path(__file__).parents[1]}"
    ) from error


class Backend(NamedTuple):
    """A loaded library of kernels."""

    #: "cuda", or the instruction set of a CPU library.
    name: str
    #: The raw ops that it implements.
    kernels: frozenset[str]
    #: For the CUDA emulator, the architecture that it imitates, such as 90 for sm_90.
    architecture: int = 0


#: The back end of each device type.
backends: dict[str, Backend] = {}
_libraries: dict[str, Path] = {}


def library_path(name: str) -> Path:
    """The file of an installed back end, such as ``cpu_avx2`` or ``cuda``."""
    return Path(str(_C.__file__)).with_name(f"libmbaops_{name}.so")


def instruction_sets() -> list[str]:
    """The instruction sets that this processor runs, fastest first."""
    return list(_C.instruction_sets())


def processor() -> str:
    """The processor's model name."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.machine()


def _attach(path: Path, device: str, architecture: int = 0) -> None:
    library = ctypes.CDLL(str(path))
    if device in _libraries:
        ctypes.CDLL(str(_libraries[device])).mbaops_detach()
    library.mbaops_attach.restype = ctypes.c_char_p
    kernels = frozenset(library.mbaops_attach(device.upper().encode()).decode().split())
    name = path.stem.partition("mbaops_cpu_")[2] or "cuda"
    backends[device], _libraries[device] = Backend(name, kernels, architecture), path


def _choose_instruction_set() -> str:
    usable = instruction_sets()
    chosen = os.environ.get("MBAOPS_ISA") or usable[0]
    if chosen not in usable:
        raise ImportError(f"MBAOPS_ISA is {chosen!r}, but this processor runs {', '.join(usable)}")
    return chosen


def _load_cuda() -> str:
    """Loads the CUDA kernels without initialising CUDA. Returns why not, or an empty string."""
    if not _C.cuda_architectures:
        return f"not built: {_C.cuda_off_reason}"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} has no CUDA"
    built, torchs = (int(v.split(".")[0]) for v in (_C.cuda_version, torch.version.cuda))
    if torchs < built and 0 < _C.driver_version() // 1000 < built:
        return f"built with CUDA {_C.cuda_version}, which this driver is too old for"
    try:
        _attach(library_path("cuda"), "cuda")
    except OSError as error:
        return f"its library does not load: {error}"
    return ""


instruction_set = _choose_instruction_set()
_attach(library_path(f"cpu_{instruction_set}"), "cpu")
cuda_off_reason = _load_cuda()


@contextmanager
def attached(path: Path, architecture: int = 90) -> Iterator[None]:
    """Runs CPU tensors on another library: that of another instruction set, or the emulator.

    In the emulator, ops make the choices that they make on a GPU of this ``architecture``.
    """
    previous = _libraries["cpu"], "cpu", backends["cpu"].architecture
    _attach(path, "cpu", 0 if "mbaops_cpu_" in path.stem else architecture)
    try:
        yield
    finally:
        _attach(*previous)


def _describe_cuda() -> str:
    if cuda_off_reason:
        return f"off ({cuda_off_reason})"
    if not _C.driver_version():
        return "off (no NVIDIA driver)"
    if not torch.cuda.is_available():
        return "off (torch sees no GPU)"
    names = (torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count()))
    return f"on ({', '.join(names)})"


def describe() -> dict[str, str]:
    """The lines of ``mbaops info``."""
    built = f"{_C.cuda_architectures} (CUDA {_C.cuda_version})" if _C.cuda_architectures else "none"
    return {
        "mbaops": _C.version,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": f"{torch.__version__} (built against {_C.torch_version}, stable ABI)",
        "compiler": _C.compiler,
        "cpu kernels": f"on ({torch.get_num_threads()} threads)",
        "instruction set": f"{instruction_set} (usable: {', '.join(instruction_sets())})",
        "cuda kernels": _describe_cuda(),
        "cuda architectures": built,
    }
