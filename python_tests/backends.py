"""Every implementation of the kernels that this machine can run. Pick some with `pytest -k`."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch

from mbaops import native

BACKENDS = [
    *native.instruction_sets(),
    "emulator_forward",
    "emulator_reverse",
    *(["gpu"] if torch.cuda.is_available() else []),
]


@contextmanager
def use_backend(name):
    """Routes the ops to a back end, and yields the device that it takes tensors on."""
    if name == "gpu":
        assert "cuda" in native.backends, native.off_reasons["cuda"]
        # As in the emulator, the tests alone judge the kernels, and `on_trial` adds their checks.
        with (
            patch.dict(native.backends, cuda=native.backends["cuda"]._replace(on_trial=False)),
            torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
        ):
            yield "cuda"
    elif name.startswith("emulator_"):
        from python_tests.emulator.library import emulated

        with emulated(reverse=name == "emulator_reverse"):
            yield "cpu"
    else:
        with native.attached(native.library_path(f"cpu_{name}")):
            yield "cpu"


@contextmanager
def on_trial(name, timed=True):
    """A CUDA back end as users meet it: it checks its kernels at first use, and may time them."""
    from python_tests.emulator.library import emulated

    with (
        nullcontext() if name == "gpu" else emulated(on_trial=True),
        torch.backends.cudnn.flags(enabled=True, deterministic=not timed, allow_tf32=True),
    ):
        yield "cuda" if name == "gpu" else "cpu"
