import gc
import os
import resource
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from python_tests.backends import BACKENDS, use_backend

# ONNX Runtime reads this once, whichever test or library imports it first.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real data sets and known answers, which is not part of the repository."""
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("MBAOPS_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip(f"no real data at {folder}; set MBAOPS_TEST_DATA")
    return folder


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _no_tuning(tmp_path_factory):
    """Keeps the choices that a developer has tuned out of the tests, and the reverse."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MBAOPS_TUNING_DIR", str(tmp_path_factory.mktemp("tuning")))
        yield


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Runs a test on each back end. Its value is the device for the test's tensors."""
    with use_backend(request.param) as device:
        yield device


@pytest.fixture
def two_threads():
    """Splits kernels over threads even where the tests run with one each."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def file_size_limit():
    """`with file_size_limit(n)` fails every write past a file's nth byte, as a full disk would."""

    @contextmanager
    def limited(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited


def pytest_collection_finish():
    """Spares the garbage collector the modules and test cases, which live until the end."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_itemcollected(item):
    """Marks the cases that run on a real GPU, which bench/gpu.py selects."""
    parameters = getattr(item, "callspec", None) and item.callspec.params.values()
    on_gpu = any(isinstance(value, str) and value in ("gpu", "cuda") for value in parameters or ())
    if on_gpu or any(
        "GPU" in mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif")
    ):
        item.add_marker("gpu")


@pytest.hookimpl(trylast=True)
def pytest_runtest_logfinish():
    """After a fault in a kernel every CUDA call fails, so pytest-xdist must start a new worker."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
