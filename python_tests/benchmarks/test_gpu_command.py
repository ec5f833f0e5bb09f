"""bench/gpu.py, rehearsed on the CPU."""

import json
import subprocess
import sys

from bench import gpu, gpu_stages
from mbaops.benchmarks.tiles import tile_choices
from python_tests.emulator.library import load


def test_rehearsal(tmp_path):
    load()
    command = [sys.executable, gpu.__file__, "--rehearse", "--minutes=60", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert list(json.loads((tmp_path / "stages.json").read_text())) == list(gpu.SHARES)
    for stage in ("training", "tiles", "benchmarks", "compile-0", "compiled"):
        assert json.loads((tmp_path / f"{stage}.json").read_text())["rows"]


def test_later_stages_run_after_one_fails_and_one_hangs(tmp_path, monkeypatch):
    scripts = {"build": "exit(1)", "contract": "import time; time.sleep(60)", "compiled": "pass"}

    def commands(stage, *_):
        return [gpu.Command([sys.executable, "-c", scripts[stage]] if stage in scripts else ["/"])]

    monkeypatch.setattr(gpu, "commands", commands)
    monkeypatch.setattr(gpu, "SHARES", {"build": 9, "contract": 1, "tiles": 9, "compiled": 40})
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--minutes=0.5", f"--out={tmp_path}"])
    assert gpu.main() == 1
    stages = json.loads((tmp_path / "stages.json").read_text()).values()
    assert [stage["status"] for stage in stages] == ["failed", "out of time", "failed", "passed"]


def test_a_stage_passes_a_failing_row_and_continues_later(tmp_path):
    path, calls = tmp_path / "rows.json", []

    def tasks(divisor):
        yield "first", lambda: {"line": 1 / divisor}
        yield "second", lambda: {"line": calls.append("second")}

    assert not gpu_stages.run(tasks(0), path, "a card", 60)
    assert gpu_stages.run(tasks(1), path, "a card", 60)
    assert calls == ["second"]


def test_the_real_run_has_cases_for_every_target_and_tile_choice():
    families = {gpu_stages.family(job.case) for job in gpu_stages.jobs(rehearse=False)}
    assert set(gpu_stages.TARGETS) <= families
    for choice in tile_choices(load()):
        assert gpu_stages.swept_jobs(choice, rehearse=False), choice
