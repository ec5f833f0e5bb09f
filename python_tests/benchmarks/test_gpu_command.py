"""bench/gpu.py, rehearsed on the CPU."""

import json
import re
import signal
import subprocess
import sys
import zipfile
from functools import partial

import pytest

from bench import gpu, gpu_stages
from bench.gpu_stages import family
from bench.gpu_turns import Turns
from mbaops.benchmarks.tiles import tile_choices
from python_tests.emulator.library import load


def test_a_rehearsal_ends_in_an_archive_that_becomes_a_table(tmp_path, monkeypatch):
    load()
    command = [sys.executable, gpu.__file__, "--rehearse", "--minutes=60", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    with zipfile.ZipFile(tmp_path / "mbaops-gpu.zip") as archive:
        assert list(json.loads(archive.read("stages.json"))) == list(gpu.SHARES)
        for stage in ("training", "commands", "tiles", "benchmarks", "compiled"):
            assert json.loads(archive.read(f"{stage}.json"))["rows"]

    monkeypatch.syspath_prepend(gpu.ROOT / "bench")
    import report

    monkeypatch.setattr(report, "GPU_RESULTS", tmp_path / "results")
    table = report.add_archive(tmp_path / "mbaops-gpu.zip")
    assert f"| {gpu_stages.REHEARSED_CASE}-k3-s1-r1 train float32 batch 2 |" in table
    assert table in report.filled(gpu.ROOT / "docs" / "cuda.md")
    with pytest.raises(SystemExit, match="is no archive"):
        report.add_archive(tmp_path / "stages.json")
    assert report.gpu_report.plain("a|<b>\n") == "a&#124;&#60;b&#62;&#10;"


def test_later_stages_run_after_one_fails_and_one_hangs(tmp_path, monkeypatch, request):
    for number in (signal.SIGINT, signal.SIGTERM):
        request.addfinalizer(partial(signal.signal, number, signal.getsignal(number)))
    hanging = "import time\ntry: time.sleep(60)\nfinally: print('last words')"
    scripts = {"build": "exit(1)", "benchmarks": hanging, "compiled": "pass"}

    def commands(stage, *_):
        return [gpu.Command([sys.executable, "-c", scripts[stage]] if stage in scripts else ["/"])]

    monkeypatch.setattr(gpu, "commands", commands)
    monkeypatch.setattr(gpu, "SHARES", {"build": 9, "benchmarks": 4, "tiles": 9, "compiled": 40})
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--minutes=0.5", f"--out={tmp_path}"])
    assert gpu.main() == 1
    with zipfile.ZipFile(tmp_path / "mbaops-gpu.zip") as archive:
        stages = json.loads(archive.read("stages.json")).values()
        assert b"\nlast words" in archive.read("benchmarks.log")
    assert [stage["status"] for stage in stages] == ["failed", "out of time", "failed", "passed"]


@pytest.mark.parametrize(("words", "code"), [("Device not supported", 0), ("Invalid read", 1)])
def test_a_sanitizer_that_cannot_attach_is_no_failure(tmp_path, monkeypatch, words, code):
    command = gpu.Command(["sh", "-c", "echo $WORDS; false"], {"WORDS": words})
    monkeypatch.setattr(gpu, "commands", lambda *_: [command])
    monkeypatch.setattr(sys, "argv", ["gpu.py", "sanitizer", f"--out={tmp_path}"])
    assert gpu.main() == code
    assert ("failed" if code else "unavailable") in (tmp_path / "stages.json").read_text()


def test_every_file_with_a_test_that_needs_a_gpu_is_run():
    paths = (gpu.ROOT / "python_tests").rglob("test_*.py")
    needing = [path for path in paths if "cuda.is_available" + "()" in path.read_text()]
    assert needing
    for path in needing:
        assert str(path.relative_to(gpu.ROOT)).startswith(tuple(gpu.TESTS)), path


def test_the_gpus_tests_can_be_collected_without_optional_packages():
    """One file that pytest cannot import fails the whole stage."""
    optional = "av|imagecodecs|openvino|pycocotools|segmentation_models_pytorch"
    for path in (gpu.ROOT / "python_tests").rglob("*.py"):
        if str(path.relative_to(gpu.ROOT)).startswith(tuple(gpu.TESTS)):
            assert not re.search(rf"^(import|from) ({optional})\b", path.read_text(), re.M), path


def test_a_stage_passes_a_failing_row_and_continues_later(tmp_path):
    path, calls = tmp_path / "rows.json", []

    def tasks(divisor):
        yield "first", lambda: {"line": 1 / divisor}
        yield "second", lambda: {"line": calls.append("second")}

    def run(divisor, seconds, needs_all):
        with Turns(tmp_path / f"{divisor} {seconds}") as turns:
            return gpu_stages.run(tasks(divisor), path, "a card", seconds, needs_all, turns)

    assert not run(1, -1, needs_all=True)
    assert not run(0, 60, needs_all=False)
    assert run(1, 60, needs_all=True)
    assert calls == ["second"]


TAKING_TURNS = """
import sys, time
from pathlib import Path
from bench.gpu_turns import Turns

folder = Path(sys.argv[1])
with Turns(folder) as turns:
    if turns.claim("timing"):
        while not (folder / "ticks").exists():
            time.sleep(0.01)
        with turns.alone():
            time.sleep(0.1)
            before = (folder / "ticks").read_text()
            time.sleep(0.2)
            assert (folder / "ticks").read_text() == before
            (folder / "done").touch()
            exec(sys.argv[2])
    while not (folder / "done").exists():
        with (folder / "ticks").open("a") as ticks:
            ticks.write(".")
        time.sleep(0.01)
print("ended")
"""


@pytest.mark.parametrize(
    ("last_act", "status", "ended"),
    [("pass", "passed", 2), ("import os; os.kill(os.getpid(), 9)", "failed", 1)],
)
def test_the_others_pause_while_one_process_times(tmp_path, last_act, status, ended):
    (script := tmp_path / "script.py").write_text(TAKING_TURNS)
    arguments = [sys.executable, script, tmp_path / "turns", last_act]
    command, log = gpu.Command(arguments, {"PYTHONPATH": str(gpu.ROOT)}), tmp_path / "log"
    assert gpu.run_stage([command] * 2, log, 60, lambda: None) == status
    assert log.read_text().split().count("ended") == ended


def test_the_first_rows_cover_each_target_in_both_dtypes_and_modes():
    targeted = [job for job in gpu_stages.jobs(False) if family(job.case) in gpu_stages.TARGETS]
    expected = {(family(job.case), job.setting) for job in targeted}
    first = gpu_stages.jobs(rehearse=False)[: len(expected)]
    assert {(family(job.case), job.setting) for job in first} == expected


def test_the_real_run_has_cases_for_every_tile_choice():
    for choice in tile_choices(load()):
        assert gpu_stages.swept_jobs(choice, rehearse=False), choice
