"""Installs that have no kernels. scripts/test-installs tries the ones that do."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mbaops import native

ROOT = Path(__file__).parents[1]
PROGRAM = """
import torch, mbaops, mbaops.cli
torch.manual_seed(0)
model, x = mbaops.create_model("espnet_dbaspp", 3, p=1, q=1), torch.randn(2, 3, 32, 32)
mbaops.ops.upsample_cross_entropy(model(x), torch.zeros(2, 64, 64).long()).backward()
with torch.no_grad():
    torch.testing.assert_close(mbaops.freeze(model.eval())(x), model(x), atol=1e-4, rtol=1e-4)
raise SystemExit(mbaops.cli.main(["info"]))
"""


def install_without_compiler(target, *options):
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-build-isolation",
        "--no-deps",
        "--no-index",
    ]
    command = [*pip, "--no-compile", "--target", target, *options, ROOT]
    return subprocess.run(
        command, env=os.environ | {"CXX": "no-such-c++"}, capture_output=True, text=True
    )


@pytest.mark.parametrize("reason", ["no working C++ compiler", "its library does not load"])
def test_the_package_works_without_kernels_and_says_so_once(reason, tmp_path):
    installed = install_without_compiler(tmp_path)
    assert installed.returncode == 0, installed.stderr
    if "library" in reason:
        shutil.copy(native._C.__file__, tmp_path / "mbaops")
        (tmp_path / "mbaops" / Path(native.backends["cpu"].path).name).write_text("damaged")
    # -S keeps an editable install from taking over, and -W always shows each repeated warning.
    done = subprocess.run(
        [sys.executable, "-S", "-W", "always", "-c", PROGRAM],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    (warning,) = (line for line in done.stderr.splitlines() if "Warning: mbaops" in line)
    (state,) = (line for line in done.stdout.splitlines() if line.startswith("cpu kernels"))
    assert "runs stock PyTorch on the CPU" in warning and reason in warning
    assert " off (" in state and reason in state


def test_a_build_that_must_have_kernels_fails_without_a_compiler(tmp_path):
    done = install_without_compiler(tmp_path, "--config-settings=cmake.define.MBAOPS_KERNELS=ON")
    assert done.returncode != 0
    assert "MBAOPS_KERNELS is ON, but no working C++ compiler" in done.stderr
