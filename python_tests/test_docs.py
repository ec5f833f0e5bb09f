"""Runs each page's Python examples in order, as a reader would, in an empty folder."""

import doctest
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch import nn

import mbaops
from mbaops.export import export_onnx
from mbaops.models import ModelConfig
from mbaops.selection.choice import forget_decisions
from mbaops.training import train as training
from mbaops.training.demo import write_shapes

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: examples
    for page in sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
    if (examples := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


def a_layer_of_the_readers(monkeypatch):
    block = SimpleNamespace(conv=nn.Conv2d(4, 4, 1), bn=nn.BatchNorm2d(4), relu=nn.ReLU())
    return {"self": block, "x": torch.randn(2, 4, 5, 5)}


def no_download(monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: None)


def a_model_and_a_photo(monkeypatch):
    mbaops.save(mbaops.create_model("espnet", 3, p=1, q=1), "RUN/model")
    for name in ("street.jpg", "a.jpg", "b.jpg"):
        Image.new("RGB", (40, 30)).save(name)
    quick_to_export = nn.Conv2d(3, 3, 1)
    quick_to_export.config = ModelConfig("toy", 3)
    export_onnx(quick_to_export, "model.onnx")


def a_short_run(monkeypatch):
    write_shapes(Path("camvid"), {"train": 2, "val": 1}, side=32)
    train = training.train
    short = {"steps": 1, "crop": 32}
    monkeypatch.setattr(mbaops, "train", lambda **given: train(**given | short))


def the_readers_own_model_and_data(monkeypatch):
    a_short_run(monkeypatch)
    Image.new("RGB", (40, 30)).save("photo.jpg")
    items = [(torch.rand(3, 8, 8), torch.arange(8).expand(8, 8) // 4) for _ in range(3)]
    return {"my_module": nn.Conv2d(3, 2, 1), "train_set": items[:2], "val_set": items[2:]}


def a_tuning_folder(monkeypatch):
    monkeypatch.setenv("MBAOPS_TUNING_DIR", "tuning")
    monkeypatch.setattr("mbaops.selection.cache.loaded", {})


# What a page takes for granted. Each function may return names that its examples use.
GIVEN = {
    "custom-training.md": the_readers_own_model_and_data,
    "espnet-mpfa.md": a_layer_of_the_readers,
    "mba-aspp.md": lambda monkeypatch: {"epochs": 2},
    "models.md": no_download,
    "prediction.md": a_model_and_a_photo,
    "training.md": a_short_run,
    "tuning.md": a_tuning_folder,
}


def test_the_pages_are_found():
    assert {*GIVEN, "README.md", "ops.md", "patch.md"} <= EXAMPLES.keys()


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    if page in GIVEN:
        names |= GIVEN[page](monkeypatch) or {}
    for example in EXAMPLES[page]:
        if example.startswith(">>>"):
            session = doctest.DocTestParser().get_doctest(example, names, page, page, 0)
            doctest.DebugRunner(verbose=False).run(session)
        else:
            exec(compile(example, page, "exec"), names)
    forget_decisions()
