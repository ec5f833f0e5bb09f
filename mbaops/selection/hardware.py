"""The facts about a processor or a GPU that a choice may depend on."""

from typing import NamedTuple

import torch

from mbaops import _compat, native
from mbaops.selection.backend import architecture_of

_VENDOR, _SPARE_ADDERS, (_, _L2, _L3) = native.processor_traits()
_LANES = {"avx512": 16, "avx2": 8}
_ONEDNN_TYPES = (
    *([torch.float32] if torch.backends.mkldnn.is_available() else []),
    *(dtype for dtype in (torch.bfloat16, torch.float16) if _compat.onednn_has(dtype)),
)
_BFLOAT16_INSTRUCTIONS = _compat.has_bfloat16_instructions()


class Hardware(NamedTuple):
    """A GPU has only a name and an architecture. The other fields describe a processor."""

    #: "cuda", or the instruction set of the CPU library.
    name: str
    #: The architecture of the code that the GPU runs, such as 90 for sm_90.
    architecture: int = 0
    vendor: str = ""
    threads: int = 0
    #: The float32 values in a vector register.
    lanes: int = 0
    #: The sizes of the second-level and last-level caches, in bytes.
    l2: int = 0
    l3: int = 0
    #: Whether vector additions can run beside multiplications, as on AMD's Zen 5.
    spare_adders: bool = False
    #: The types in which stock convolutions run on oneDNN.
    onednn_types: tuple[torch.dtype, ...] = ()
    bfloat16_instructions: bool = False


@_compat.run_while_tracing
def thread_count() -> int:
    return torch.get_num_threads()


def hardware_of(backend: native.Backend, device_index: int, threads: int) -> Hardware:
    """What ``backend`` runs on."""
    if backend.name == "cuda":
        return Hardware("cuda", architecture_of(backend.path, backend.architecture, device_index))
    return Hardware(
        backend.name,
        vendor=_VENDOR,
        threads=threads,
        lanes=_LANES.get(backend.name, 4),
        l2=_L2,
        l3=_L3,
        spare_adders=_SPARE_ADDERS,
        onednn_types=_ONEDNN_TYPES,
        bfloat16_instructions=_BFLOAT16_INSTRUCTIONS,
    )
