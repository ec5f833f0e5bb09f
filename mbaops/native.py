"""Loads the compiled back ends, and says what is loaded and why."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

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

#: The names of the raw ops that have a kernel, by device type.
kernels: dict[str, frozenset[str]] = {}


def library_path(name: str) -> Path:
    """The file of an installed back end, such as ``cpu_avx2`` or ``cuda``."""
    return Path(str(_C.__file__)).with_name(f"libmbaops_{name}.so")


def instruction_sets() -> list[str]:
    """The instruction sets that this processor runs, fastest first."""
    return list(_C.instruction_sets())


def _attach(library: ctypes.CDLL, device: str) -> None:
    library.mbaops_attach.restype = ctypes.c_char_p
    kernels[device] = frozenset(library.mbaops_attach(device.upper().encode()).decode().split())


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
        _attach(ctypes.CDLL(str(library_path("cuda"))), "cuda")
    except OSError as error:
        return f"its library does not load: {error}"
    return ""


instruction_set = _choose_instruction_set()
_cpu = ctypes.CDLL(str(library_path(f"cpu_{instruction_set}")))
_attach(_cpu, "cpu")
cuda_off_reason = _load_cuda()


@contextmanager
def attached(path: Path) -> Iterator[None]:
    """Runs CPU tensors on another library: that of another instruction set, or the emulator."""
    global _cpu
    previous, library = _cpu, ctypes.CDLL(str(path))
    previous.mbaops_detach()
    _attach(_cpu := library, "cpu")
    try:
        yield
    finally:
        library.mbaops_detach()
        _attach(_cpu := previous, "cpu")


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
