"""Builds the emulator's libraries when they are out of date, and runs ops on them."""

import ctypes
import fcntl
import functools
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from mbaops import native

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("MBAOPS_EMULATOR_BUILD", ROOT / "build" / "emulator"))
SANITIZED = "MBAOPS_EMULATOR_SANITIZED"


def _structure(*names):
    class Structure(ctypes.Structure):
        _fields_ = [(name, ctypes.c_int64) for name in names]

        def as_dict(self):
            return {name: getattr(self, name) for name in names}

    return Structure


# These two mirror state.h.
Settings = _structure("reverse", "architecture", "multiprocessors", "count_traffic", "edge_blocks")
Counters = _structure(
    "launches",
    "blocks",
    "global_bytes",
    "wide_bytes",
    "request_sectors",
    "block_sectors",
    "launch_sectors",
    "shared_wavefronts",
    "bank_conflicts",
)


@functools.cache  # a failed build is reported by each test, but tried once
def _try_cmake(*arguments):
    tools = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [shutil.which("cmake", path=tools) or "cmake", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | {"PATH": tools}, capture_output=True, text=True)


def _cmake(*arguments):
    done = _try_cmake(*arguments)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]


@functools.cache
def build(target="mbaops_emulator"):
    """The path of a library that is up to date, or None where there are no CUDA headers."""
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (BUILD / "build.ninja").exists():
            cache = ["-DCMAKE_CXX_COMPILER_LAUNCHER=ccache"] if shutil.which("ccache") else []
            python = f"-DPython_EXECUTABLE={sys.executable}"
            _cmake("-S", ROOT, "-B", BUILD, "-GNinja", "-DMBAOPS_CUDA=OFF", python, *cache)
        if "MBAOPS_CUDA_INCLUDE_DIR-NOTFOUND" in (BUILD / "CMakeCache.txt").read_text():
            (BUILD / "build.ninja").unlink()  # look again next time
            return None
        _cmake("--build", BUILD, "--target", target, "-j", len(os.sched_getaffinity(0)))
    return BUILD / "python_tests" / "emulator" / f"lib{target}.so"


@functools.cache
def load():
    """The emulator's library: the sanitized one in a process that test_sanitizers.py started."""
    path = os.environ.get(SANITIZED) or build()
    if path is None:
        pytest.skip("the emulator needs the CUDA toolkit's headers; set CUDA_HOME")
    library = ctypes.CDLL(str(path))
    library.emulator_settings.restype = ctypes.POINTER(Settings)
    library.emulator_counters.restype = ctypes.POINTER(Counters)
    library.emulator_pop_launched.restype = ctypes.c_int64
    return library


@functools.cache
def _function_names():
    symbols = subprocess.check_output(["nm", "--demangle", load()._name], text=True)
    found = re.findall(
        r"^(\w+) [tTwW] (?:void )?(?:\w+::|\(anonymous namespace\)::)*(\w+)", symbols, re.M
    )
    return {int(address, 16): name for address, name in found}


def launched_kernels():
    """The bare names of the kernels that have run since the last call of this function."""
    return {_function_names()[address] for address in iter(load().emulator_pop_launched, 0)}


@contextmanager
def emulated(on_trial=False, **options):
    """Runs CPU tensors on the CUDA kernels, with any `Settings`. Yields fresh counters."""
    library = load()
    settings, counters = library.emulator_settings().contents, library.emulator_counters().contents
    before = settings.as_dict()
    settings.__init__(**before | options)
    counters.__init__(**dict.fromkeys(counters.as_dict(), 0))
    try:
        # TF32 could not meet the tests' limits for float32, so it is off unless a test allows it.
        with (
            native.attached(Path(library._name), settings.architecture, on_trial),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            yield counters
    finally:
        settings.__init__(**before)
