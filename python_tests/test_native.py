import importlib.util
import shutil
import subprocess

import pytest
import torch

from mbaops import native
from mbaops.ops import depthwise_conv2d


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
    before = native.kernels["cpu"]
    with (
        pytest.raises(KeyError),
        native.attached(native.library_path(f"cpu_{native.instruction_sets()[-1]}")),
    ):
        raise KeyError
    assert native.kernels["cpu"] == before


def test_large_outputs_are_reused_only_once_freed():
    def large(value):
        return depthwise_conv2d(
            torch.ones(1, 1, 1, 1), torch.full((1, 1, 1, 1), value), padding=1500
        )

    first = large(1.0)
    address, view = first.data_ptr(), first[0, 0, 1500]
    del first
    second = large(2.0)
    assert second.data_ptr() != address
    assert (view.sum(), second.sum()) == (1, 2)
    del view
    third = large(3.0)
    assert (third.data_ptr(), third.sum()) == (address, 3)


def test_an_impossible_output_is_an_error():
    with pytest.raises(RuntimeError, match="depthwise_conv2d: out of memory"):
        depthwise_conv2d(torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 1), padding=10**8)
