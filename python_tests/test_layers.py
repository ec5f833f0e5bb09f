"""Imports and includes run downward only."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"_compat", "errors", "atomic", "extras", "lazy", "native", "progress", "reference", "threads"},
    {"selection"},
    {"ops"},
    {"fusion"},
    {"nn"},
    {"patching"},
    {"models"},
    {"data"},
    {"inference"},
    {"evaluation", "export"},
    {"training"},
    {"benchmarks"},
    {"cli", "__main__", "__init__"},
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer}
INCLUDES = {"core": {"core"}, **{name: {"core", name} for name in ("cpu", "cuda", "bindings")}}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_downward():
    for path in (ROOT / "mbaops").rglob("*.py"):
        home = path.relative_to(ROOT / "mbaops").parts[0].removesuffix(".py")
        for name in imports(path):
            package, _, rest = name.partition(".")
            if package == "mbaops" and rest:
                assert HEIGHT[rest.partition(".")[0]] <= HEIGHT[home], f"{path} imports {name}"
            assert package != "lightning" or home == "training", f"{path} imports {name}"


@pytest.mark.parametrize("folder", INCLUDES)
def test_includes_run_downward(folder):
    for path in (ROOT / "csrc" / folder).rglob("*.*"):
        text = path.read_text()
        assert set(re.findall(r'#include "(\w+)/', text)) <= INCLUDES[folder], path
        assert folder == "bindings" or not re.search(r"#include <(torch|ATen|c10)", text), path


def sources(*folders):
    return [path for folder in folders for path in (ROOT / "mbaops" / folder).rglob("*.py")]


def test_only_the_selection_layer_asks_for_a_tensors_device():
    """A branch on the device would be one that the CUDA emulator does not take."""
    about_the_tensor = {"checks.py", "dispatch.py"}  # they compare devices, and follow autocast
    for path in sources("ops", "fusion", "nn", "patching", "models"):
        if path.name not in about_the_tensor:
            assert not re.search(r"\.is_cuda|\.is_cpu|device\.type", path.read_text()), path


def test_private_names_of_torch_stand_in_one_file():
    own = {"_C", "_asdict", "_fields", "_fused", "_make", "_replace"}
    for path in sources("."):
        is_home = path.name == "_compat.py" or path.match("training/loop.py")  # for Lightning's
        for node in () if is_home else ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and re.match(r"_[^_]", node.attr):
                owner = ast.unparse(node.value)
                is_ours = owner in ("self", "cls", "super()") or (
                    node.attr in own and owner != "torch"
                )
                assert is_ours and node.attr not in vars(torch.nn.Module()), f"{path}: {node.attr}"
        private = [name for name in imports(path) if re.match(r"(torch|timm)\b.*\._", name)]
        assert path.name == "_compat.py" or not private, path


def test_ops_modules_and_espnet_need_torch_alone():
    script = """
import sys, torch
before = set(sys.modules)
import mbaops
mbaops.patch(mbaops.create_model("espnet", 3)), mbaops.nn.MBAASPP, mbaops.ops.mrb
print(*{name.partition(".")[0] for name in set(sys.modules) - before})
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    extras = {"timm", "lightning", "PIL", "cv2", "torchvision", "safetensors", "rich", "onnx"}
    assert "mbaops" in done.stdout.split()
    assert not extras & set(done.stdout.split())
