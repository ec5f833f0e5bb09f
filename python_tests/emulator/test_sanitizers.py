"""The contract suite in the emulator, under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from python_tests.emulator.library import BUILD, ROOT, SANITIZED, build


@pytest.fixture(scope="module")
def run_sanitized():
    """Runs Python with the sanitizers' runtime loaded first, as they require."""
    library = build("mbaops_emulator_sanitized")
    if library is None:
        pytest.skip("the emulator needs the CUDA toolkit's headers; set CUDA_HOME")
    compiler = re.search("CMAKE_CXX_COMPILER:.*=(.*)", (BUILD / "CMakeCache.txt").read_text())[1]
    runtimes = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        SANITIZED: str(library),
        "LD_LIBRARY_PATH": str(Path(torch.__file__).with_name("lib")),
        "LD_PRELOAD": " ".join(runtimes),
        # Python keeps memory to the end, and recording each allocation's stack is slow.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:detect_stack_use_after_return=0",
        "OMP_NUM_THREADS": "1",
    }

    def run(*arguments):
        command = [sys.executable, *(part.format(library=library) for part in arguments)]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout[-3000:] + done.stderr[:6000]

    return run


@pytest.mark.parametrize(
    ("bug", "report"),
    [
        ("none", "correct"),
        ("32-bit overflow", "signed integer overflow"),
        ("unwrapped overrun", "heap-buffer-overflow"),
    ],
)
def test_planted_bug_is_reported(run_sanitized, bug, report):
    status, output = run_sanitized("-m", "python_tests.emulator.planted_bugs", "{library}", bug)
    assert report in output
    assert (status == 0) == (bug == "none")


def test_contract_suite(run_sanitized):
    # The half types share all their code but the conversions, so one of them stands for both.
    chosen = "emulator_forward and (bfloat16 or float32 or random_shapes or views or gradcheck)"
    status, output = run_sanitized(
        "-m", "pytest", "-qx", "--capture=sys", "python_tests/ops/test_contract.py", "-k", chosen
    )
    assert status == 0, output


def test_many_tiles(run_sanitized):
    test = "python_tests/cuda/test_tiles.py::test_many_tiles"
    status, output = run_sanitized("-m", "pytest", "-qx", "--capture=sys", test, "-k", "emulator")
    assert status == 0, output
