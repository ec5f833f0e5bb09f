import importlib.util
import os
import platform
import shutil
import subprocess
import sys

import pytest
import torch

from mbaops import native
from mbaops.ops import depthwise_conv2d, upsample_argmax


def execute_native_again():
    spec = importlib.util.spec_from_file_location("native_again", native.__file__)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))


@pytest.mark.skipif(not shutil.which("nm"), reason="needs binutils")
def test_libraries_use_only_the_stable_abi():
    libraries = list(native.library_path("cuda").parent.glob("libmbaops_*.so"))
    assert libraries
    for library in libraries:
        needed = subprocess.check_output(["nm", "-DuC", library], text=True)
        assert "aoti_torch_empty_strided" in needed
        assert not [
            s for s in needed.splitlines() if any(n in s for n in (" at::", "c10::", "torch::"))
        ]


def test_too_old_a_torch_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.1"))
    with pytest.raises(ImportError, match=r"needs torch 2\.10 or later, and found 2\.9\.1"):
        execute_native_again()


def test_an_unusable_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("MBAOPS_ISA", "sve")
    with pytest.raises(ImportError, match="MBAOPS_ISA is 'sve', but this processor runs"):
        execute_native_again()


def test_description_says_why_a_back_end_is_off():
    lines = native.describe()
    assert lines["instruction set"].startswith(native.instruction_set)
    state, _, reason = lines["cuda kernels"].partition(" ")
    assert state == ("on" if torch.cuda.is_available() else "off")
    assert len(reason) > 10


def test_leaving_another_library_restores_the_kernels():
    before = native.backends["cpu"].kernels
    with (
        pytest.raises(KeyError),
        native.attached(native.library_path(f"cpu_{native.instruction_sets()[-1]}")),
    ):
        raise KeyError
    assert native.backends["cpu"].kernels == before


def test_a_large_output_can_be_resized():
    out = depthwise_conv2d(torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 1), padding=1500)
    assert out.nbytes > 32 << 20
    assert out.resize_(2, *out.shape[1:])[0].sum() == 1


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="this is how glibc's malloc works")
def test_loading_the_kernels_leaves_malloc_as_it_was():
    """Once glibc has freed a large mapped block, it serves all smaller ones from its heap."""
    script = """
import ctypes, torch, mbaops.ops
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
block = libc.malloc(30 << 20)
is_mapped = ctypes.c_size_t.from_address(block - 8).value & 2
raise SystemExit(not is_mapped)
"""
    clean = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    assert subprocess.run([sys.executable, "-c", script], env=clean).returncode == 0


def test_an_impossible_output_is_the_allocators_own_error():
    with pytest.raises(RuntimeError, match=r"DefaultCPUAllocator: .* allocate 1600000"):
        depthwise_conv2d(torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 1), padding=10**8)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_full_gpu_raises_torchs_own_error():
    ones = torch.ones(1, 1, 1, 1, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        upsample_argmax(ones, (10**6, 10**6))
