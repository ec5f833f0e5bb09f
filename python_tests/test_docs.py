"""Follows the manual as a reader would: its examples, its commands and its links."""

import doctest
import re
import shlex
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import mbaops
from mbaops.cli import main
from mbaops.cli.parser import build_parser
from mbaops.selection.choice import forget_decisions
from mbaops.training import train as training
from mbaops.training.demo import write_shapes

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
TEXTS = {name: path.read_text("utf-8") for name, path in PAGES.items()}
# A page's examples build on each other, except in examples.md, where each section stands alone.
SECTIONS = {part.partition("\n")[0]: part for part in TEXTS["examples.md"].split("\n## ")[1:]}
SMP = "An smp model from folder to ONNX"


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(text):
    lines = "".join(blocks(text, "sh")).splitlines()
    found = (shlex.split(line, comments=True) for line in lines if line.startswith("mbaops "))
    return [words[1:] for words in found if "..." not in words]


EXAMPLES = {
    name: examples
    for name, text in (TEXTS | SECTIONS).items()
    if name != "examples.md" and (examples := blocks(text, "python"))
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mbaops.cli.commands.keep_freed_memory", lambda: None)


def no_download(monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: None)


def a_model_and_a_photo(monkeypatch):
    mbaops.save(mbaops.create_model("espnet", 3, p=1, q=1), "RUN/model")
    for name in ("street.jpg", "a.jpg", "b.jpg"):
        Image.new("RGB", (40, 30)).save(name)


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


def a_checkpoint_of_mmcvs(monkeypatch):
    shapes = {
        "channel_compressor.weight": (64, 64, 1, 1),
        "channel_compressor.bias": (64,),
        "content_encoder.weight": (400, 64, 3, 3),
        "content_encoder.bias": (400,),
    }
    torch.save({key: torch.randn(shape) / 10 for key, shape in shapes.items()}, "carafe.pth")


def a_loader(monkeypatch):
    Image.new("RGB", (40, 30)).save("photo.jpg")
    return {"loader": [(torch.rand(2, 3, 32, 32), torch.randint(3, (2, 32, 32)))]}


def the_commands_on_a_small_unet(monkeypatch):
    write_shapes(Path("my-data"), {"train": 2, "val": 1}, side=32)
    Image.new("RGB", (40, 30)).save("photo.jpg")
    small = "--backbone test_resnet --no-pretrained --steps 1 --batch 2 --crop 32 --options"
    train, *others = commands(SECTIONS[SMP])
    for command in [[*train, *small.split(), "decoder_channels=[8,8,8,8,8]"], *others]:
        assert main(command) == 0


# What a page takes for granted. Each function may return names that its examples use.
GIVEN = {
    "custom-training.md": the_readers_own_model_and_data,
    "mba-aspp.md": lambda monkeypatch: {"epochs": 2},
    "models.md": no_download,
    "prediction.md": a_model_and_a_photo,
    "training.md": a_short_run,
    "tuning.md": a_tuning_folder,
    "Moving from mmcv": a_checkpoint_of_mmcvs,
    "Your own training loop": a_loader,
    SMP: the_commands_on_a_small_unet,
}


def test_the_examples_are_found():
    assert {*GIVEN, *SECTIONS, "README.md", "ops.md", "patch.md"} <= EXAMPLES.keys()


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run_and_their_assertions_hold(page, monkeypatch):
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


def test_every_command_has_valid_flags():
    parser, found = build_parser(), commands("".join(TEXTS.values()))
    assert len(found) > 20
    for command in found:
        assert parser.parse_args(command).command


def test_check_prints_what_the_data_page_shows(capsys):
    (session,) = blocks(TEXTS["data.md"], "console")
    command, _, output = session.removeprefix("$ mbaops ").partition("\n")
    write_shapes(Path("my-data"), {"train": 8, "val": 2})
    assert main(command.split()) == 0
    assert capsys.readouterr().out.split() == output.split()

    Path("my-data/masks/train/003.png").unlink()
    Path("my-data/images/val/001.png").write_text("damaged")
    assert main(["check", "my-data"]) == 1
    printed = capsys.readouterr().out.replace(str(Path.cwd()), "/home/me")
    assert printed[printed.index("problem:") :] in blocks(TEXTS["data.md"], "text")


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    prose = "".join(TEXTS[page].split("```")[::2])
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / (file or page)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", TEXTS[target.name].lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
