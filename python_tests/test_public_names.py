"""What a user meets after a bare `import mbaops`: the manual's names, types and help."""

import inspect
import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest

import mbaops

ROOT = Path(__file__).parents[1]
# Each name is looked up in a new copy of the package, so that no earlier one has imported it.
LOOK_UP = """
import os, sys
import mbaops
assert "torch" not in sys.modules
import lightning, torch
for name in sys.argv[1:]:
    if os.fork() == 0:
        try:
            eval(name)
        except Exception as error:
            print(name, error, flush=True)
        os._exit(0)
    os.wait()
"""


def test_every_dotted_name_in_the_manual_works():
    text = "".join(
        page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    )
    names = set(re.findall(r"(?<![\w/.])mbaops(?:\.[A-Za-z_]\w*)+", text))
    assert {"mbaops.models.importers", "mbaops.Predictor"} <= names
    # The names that share a first part are looked up together, the longest first.
    groups = {}
    for name in sorted(names | {f"mbaops.{name}" for name in mbaops.__all__}, key=len)[::-1]:
        groups.setdefault(name.split(".")[1] if name.count(".") > 1 else "", []).append(name)
    arguments = [", ".join(group) for group in groups.values()]
    done = subprocess.run(
        [sys.executable, "-c", LOOK_UP, *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_the_commands_functions_are_at_the_top_level():
    assert all(map(inspect.isfunction, (mbaops.train, mbaops.evaluate, mbaops.export_onnx)))
    assert not hasattr(mbaops, "trian") and not hasattr(mbaops.training, "trian")


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    def without_lightning(name):
        raise ModuleNotFoundError(name="absent_library.part")

    monkeypatch.setattr("mbaops.lazy.import_module", without_lightning)
    with pytest.raises(ImportError, match=r"absent_library.*pip install .*\[train\]"):
        mbaops.__getattr__("train")


def test_the_package_says_that_it_is_typed():
    assert files("mbaops").joinpath("py.typed").is_file()


@pytest.mark.parametrize("name", sorted(set(mbaops.nn.__all__) - {"GriddingWarning"}))
def test_help_describes_each_argument_of_a_module(name):
    cls = getattr(mbaops.nn, name)
    described = cls.__doc__.partition("Args:")[2]
    for parameter in inspect.signature(cls).parameters.values():
        assert parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        assert re.search(rf"\b{parameter.name}\b[\w, ]*:", described), parameter.name
