import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

import mbaops
from mbaops import extras
from mbaops.atomic import atomic_write
from mbaops.cli import commands, main
from mbaops.training.demo import run_demo, write_shapes
from mbaops.training.run_folder import RunFolder

TINY = ["--model", "espnet", "--options", "p=1", "q=1", "--batch", "2", "--accelerator", "cpu"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
TORCHRUN += ["--local-addr=127.0.0.1", "-m", "mbaops"]


@pytest.fixture
def call(capsys, monkeypatch):
    """Runs a command in this process, and returns its exit code, output and error output."""
    monkeypatch.setattr(commands, "keep_freed_memory", lambda: None)

    def run(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


@pytest.fixture
def data(tmp_path):
    write_shapes(tmp_path / "data", {"train": 4, "val": 3}, side=32)
    (tmp_path / "data" / "classes.txt").write_text("=1+1\n[red]<b>\n:smile:\n\x1b[2J")
    return tmp_path / "data"


def test_help_imports_nothing_heavy():
    script = "import sys, mbaops.cli; mbaops.cli.build_parser().format_help(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "numpy", "rich", "yaml", "cv2"} & set(modules)


def test_a_missing_extra_is_named_and_info_needs_none(call, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda module: None)
    code, _, error = call("check", ".")
    assert code == 1 and 'pip install ".[train]"' in error
    code, output, _ = call("info")
    assert code == 0 and torch.__version__ in output


def test_check_prints_names_as_text_and_lists_problems(call, data, tmp_path):
    code, output, _ = call("check", data, "--out", tmp_path / "sheet.jpg")
    assert code == 0 and (tmp_path / "sheet.jpg").exists()
    assert all(name in output for name in ("=1+1", "[red]<b>", ":smile:", r"\x1b[2J"))
    (data / "masks" / "val" / "001.png").unlink()
    (data / "images" / "train" / "002.png").write_text("not a picture")
    code, output, _ = call("check", data)
    assert code == 1 and output.count("problem: ") == 2


def test_from_training_to_prediction(call, data, tmp_path):
    model = tmp_path / "run" / "model"
    assert call("train", *TINY, "--data", data, "--steps", 2, "--out", model.parent)[0] == 0
    scores = json.loads(call("eval", model, "--data", data, "--json")[1])
    assert (scores["images"], len(scores["per_class_iou"])) == (3, 4)
    assert all(0 <= scores[name] <= 1 for name in ("miou", "mpa", "fwiou", "pixel_accuracy"))
    assert "[red]<b>" in call("eval", model, "--data", data, "--scales", 0.5, 1)[1]
    code, _, error = call("predict", model, data / "images" / "val", "no.png", "--out", tmp_path)
    assert code == 1 and "no.png" in error
    assert (tmp_path / "masks" / "002.png").exists()
    assert call("train", "--resume", model.parent, "--out", f"{model.parent}/", *TINY)[0] == 0


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9"), "a:%d \x1b[2J" + "é" * 120])
def test_every_command_takes_any_path(call, data, tmp_path, name):
    root = tmp_path / name
    root.mkdir()
    data = data.rename(root / name)
    for kind in ("images", "masks"):
        (data / kind / "val" / "000.png").rename(data / kind / "val" / f"{name}.png")
    (root / "link").symlink_to("run")
    model, half = root / "link" / "model", ["--dtype", "bfloat16"]
    for arguments in (
        ["check", data, "--out", root / f"{name}.jpg"],
        ["train", *TINY, "--data", data, "--steps", 1, "--out", root / "link"],
        ["train", "--resume", root / "link"],
        ["eval", model, "--data", data, "--out", root / "scores", *half],
        ["predict", model, data / "images" / "val", "--out", root / "results", *half],
    ):
        code, output, error = call(*arguments)
        assert code == 0, error
        assert not re.search(r"\x1b|\\udc", output + error)
    worst = json.loads((root / "scores" / "scores.json").read_bytes())["worst_images"]
    assert sum(name[:3] in row["image"] for row in worst) == 1
    assert (root / "results" / "masks" / f"{name}.png").exists()


def test_a_full_disk_fails_each_command_and_changes_no_file(call, data, tmp_path, file_size_limit):
    out = tmp_path / "out"
    mbaops.save(mbaops.create_model("espnet", 4, p=1, q=1), tmp_path / "model")
    for arguments in (
        ["check", data, "--out", out / "sheet.jpg"],
        ["eval", tmp_path / "model", "--data", data, "--out", out],
        ["predict", tmp_path / "model", data / "images" / "val", "--out", out],
    ):
        assert call(*arguments)[0] == 0
        before = {path: path.read_bytes() for path in out.rglob("*.*")}
        with file_size_limit(1000):
            code, _, error = call(*arguments, "--overwrite")
        assert code == 1 and f"{out}/" in error and "too large" in error
        assert {path: path.read_bytes() for path in out.rglob("*.*")} == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is full")
def test_output_that_cannot_be_printed_is_an_error():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "mbaops", "info"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("No space")) == (1, 1)


def test_tuning_that_cannot_be_saved_is_an_error(call, monkeypatch):
    report = MagicMock(timings=["one"], files=[])
    monkeypatch.setattr("mbaops.benchmarks.tuning.tune_model", lambda *_: report)
    code, _, error = call("tune", "espnet")
    assert code == 1 and "could not be saved" in error


def test_sigterm_leaves_no_draft_of_a_prediction(call, tmp_path, monkeypatch):
    def predict(*_, **__):
        with atomic_write(tmp_path / "a.mp4") as draft:
            draft.touch()
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("mbaops.inference.files.predict", predict)
    with pytest.raises(SystemExit, match="143"):
        call("predict", "model", "a.mp4", "--out", tmp_path)
    assert not list(tmp_path.iterdir())


def test_eval_under_torchrun_prints_one_object(call, data, tmp_path):
    mbaops.save(mbaops.create_model("espnet", 4, p=1, q=1), tmp_path / "model")
    flags = ["eval", tmp_path / "model", "--data", data, "--device", "cpu", "--json"]
    shared = json.loads(subprocess.check_output([*TORCHRUN, *flags], text=True))
    assert shared == json.loads(call(*flags)[1])


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("train --model espnet --data nowhere --out {out}", "nowhere does not exist"),
        ("train --model espnt --data {data} --out {out}", "did you mean 'espnet'"),
        ("train --model espnet --data {data} --out {out} --options r=1", "no option 'r'"),
        ("train --model espnet --data {data} --out {out} --batch 3 --devices 2", "shared equally"),
        ("train --model espnet --data {data} --out {out} --options num_classes=3", "no option"),
        ("train --model espnet --data {data}", "needs --out"),
        ("train --model espnet --data no\x1b[2Jwhere --out {out}", r"no\x1b[2Jwhere"),
        ("train --resume {data}", "is not a run"),
        ("eval {data} --data {data}", "not a model folder"),
    ],
)
def test_bad_input_gets_one_line(call, data, tmp_path, arguments, complaint):
    words = [word.format(data=data, out=tmp_path / "run") for word in arguments.split()]
    code, output, error = call(*words)
    assert (code, output, error.count("\n")) == (1, "", 1)
    assert complaint in error


def test_running_out_of_memory_gets_advice(call, data, tmp_path, monkeypatch):
    model = mbaops.create_model("espnet", 4, p=1, q=1)
    mbaops.save(model, tmp_path / "model")
    monkeypatch.setattr(type(model), "logits", lambda self, x: torch.empty(1 << 58))
    code, _, error = call("eval", tmp_path / "model", "--data", data)
    assert code == 1 and "out of memory; a small --tile" in error
    code, _, error = call("train", *TINY, "--data", data, "--out", tmp_path / "run")
    assert code == 1 and "out of memory" in error and "lower --batch" in error


def test_the_authors_espnet_scores_as_published(call, shared_data, tmp_path):
    weights = shared_data / "espnet" / "espnet_p_2_q_8_camvid.pth"
    assert call("import", "espnet", weights, "--preset", "camvid", "--out", tmp_path / "m")[0] == 0
    scores = json.loads(call("eval", tmp_path / "m", "--data", shared_data / "camvid", "--json")[1])
    assert scores["miou"] == pytest.approx(0.6985, abs=5e-4)
    assert scores["pixel_accuracy"] == pytest.approx(0.9257, abs=5e-4)


def test_import_takes_colours_from_a_class_file_and_leaves_out_void(call, shared_data, tmp_path):
    rows = [f"{index},kind {index},{index},0,9" for index in range(11)]
    (tmp_path / "c.csv").write_text("\n".join(["id,name,r,g,b", *rows, "255,void,0,0,0"]))
    weights = shared_data / "espnet" / "espnet_p_2_q_8_camvid.pth"
    flags = ["--preset", "camvid", "--class-file", tmp_path / "c.csv", "--out", tmp_path / "m"]
    assert call("import", "espnet", weights, *flags)[0] == 0
    config = mbaops.load(tmp_path / "m").config
    assert (config.class_names[-1], config.palette[-1]) == ("kind 10", (10, 0, 9))


def test_the_demo_writes_overlays(tmp_path):
    evaluation = run_demo(tmp_path / "demo", steps=2)
    assert len(list((tmp_path / "demo" / "overlays").iterdir())) == evaluation.result.images


@pytest.mark.skipif(os.name != "posix", reason="halts a process group")
def test_two_processes_resume_from_any_moment(data, tmp_path):
    """A copy of the folder, taken while the run is halted, is what kill -9 would leave."""
    flags = [*TINY, "--data", data, "--devices", "2", "--steps", "20", "--checkpoint-seconds", "0"]
    whole, killed = RunFolder(tmp_path / "whole"), RunFolder(tmp_path / "killed")
    command = [sys.executable, "-m", "mbaops", "train", *flags, "--out", whole.path]
    with subprocess.Popen(command, start_new_session=True) as job:
        while job.poll() is None and not (whole.last / "config.json").exists():
            time.sleep(0.02)
        time.sleep(0.1)
        os.killpg(job.pid, signal.SIGSTOP)
        try:
            time.sleep(0.2)
            shutil.copytree(whole.path, killed.path)
        finally:
            os.killpg(job.pid, signal.SIGCONT)
    assert job.returncode == 0
    assert killed.read_checkpoint()["progress"]["step"] < 20

    resume = ["train", "--resume", killed.path, "--checkpoint-seconds", "99"]
    subprocess.run([*TORCHRUN, *resume], check=True)
    ours, theirs = (mbaops.load(run.last).state_dict() for run in (whole, killed))
    assert all(torch.equal(ours[key], theirs[key]) for key in ours)


def test_bench_writes_its_json_into_a_new_folder(call, tmp_path):
    file = tmp_path / "results" / "cpu.json"
    flags = ["--quick", "--modes", "forward", "--device", "cpu", "--json", file]
    code, output, _ = call("bench", "cap_concat", *flags)
    assert code == 0 and "cap_concat/" in output and "cap_concat/" in file.read_text()
