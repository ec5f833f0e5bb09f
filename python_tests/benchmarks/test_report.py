import argparse
import json
import re
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from mbaops.benchmarks.case import all_cases
from mbaops.benchmarks.harness import Result


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    return import_module


def row(name, mode, ratio, peers=("eager nchw", "compiled nchw", "onnxruntime", "openvino")):
    ours = {"mbaops nchw": 2, "mbaops nhwc": 1}
    return Result(name, mode, ours, dict.fromkeys(peers, ratio), 1, 1, 1, target=2)


def test_the_docs_tables_and_chart_are_those_of_the_committed_results(script):
    report = script("report")
    for page in report.PAGES:
        assert report.filled(page) == page.read_text("utf-8"), "run python bench/report.py"
    labels = report.chart_labels(report.chart(report.cpu_runs()))
    with Image.open(report.CHART) as picture:
        assert picture.info["Description"] == labels, "run python bench/report.py"


def test_a_bar_is_the_worst_row_of_its_group_and_marks_absent_peers(script):
    report = script("report")
    wide = [
        row("carafe/large", "forward", 13.8),
        row("carafe/small", "forward", 6.1),
        row("carafe_from_logits/large", "forward", 11.7),
        row("carafe/large", "train", 14),
    ]
    narrow = [row("espnet/a", "forward", 0.8), row("espnet/b", "forward", 1.5, ["eager nchw"])]
    narrow[0].beside = {"openvino int8": 0.5}
    runs = [report.Run("A", "", wide, [], []), report.Run("B", "", narrow, [], ["mpfa/a train"])]
    figure = report.chart(runs)
    groups = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    drawn = {
        (panel, groups[round(bar.get_center()[1])], bars.get_label()): bar.get_x() + bar.get_width()
        for panel, axes in enumerate(figure.axes)
        for bars in axes.containers
        for bar in bars
    }
    expected = {(0, "CARAFE", "inference"): 6.1, (0, "CARAFE", "training step"): 14}
    assert drawn == pytest.approx(expected | {(1, "ESPNet", "inference"): 0.8})
    assert report.chart_labels(figure) == "6.10x 14.00x 0.80x*"
    tables = report.speed_tables(runs)
    assert re.search(r"0\.80 \*\*loss.*0\.5 openvino int8", tables)
    assert re.search(r"1\.50 \*\*miss.*compiled, onnxruntime, openvino", tables)
    assert "Not measured: `mpfa/a train`" in tables
    assert {report.group_of(case.name) for case in all_cases()} == set(report.GROUPS)


def test_a_headline_spans_its_rows_in_all_runs_and_says_what_is_missing(script):
    report = script("report")
    old = "| Name | I | T |\n|---|---|---|\n| `carafe` | 9x | 9x |\n| `MRB`, `x` | | |"
    wide = [row("carafe/a", "forward", 13.8), row("omrb/a", "forward", 5), row("mrb/a", "train", 2)]
    narrow = [row("carafe/a", "forward", 0.96, ["eager nchw"])]
    runs = [report.Run("A", "", wide, [], []), report.Run("B", "", narrow, [], [])]
    table = report.headline_table(old, runs)
    assert "| `carafe` | 0.96-14x\\* | not measured |" in table
    assert "| `MRB`, `x` | not measured | 2.0x |" in table
    assert "A and B" in table and "not timed" in table
    alone = report.headline_table(table, runs[:1])
    assert "| `carafe` | 14x |" in alone and "with A." in alone and "not timed" not in alone
    for pattern in report.HEADLINES.values():
        assert any(re.match(pattern, case.name) for case in all_cases())


@pytest.mark.parametrize("is_widest", [True, False])
def test_the_headline_rows_come_first_and_every_row_ends_with_all_peers(script, is_widest):
    cpu, cases = script("cpu"), all_cases()
    jobs = cpu.plan(cases, is_widest)
    leads = [bool(re.match(cpu.HEADLINES, job.row)) for job in jobs]
    later = {job.row for job in jobs[leads.index(False) :] if re.match(cpu.HEADLINES, job.row)}
    assert later <= {job.row for job in jobs[: leads.index(False)]}
    last = {job.row: job for job in jobs}
    assert all(last[f"{case.name} {mode}"].compiles for case in cases for mode in case.targets)


def test_a_run_saves_each_row_and_continues_where_it_stopped(script, monkeypatch, tmp_path):
    cpu, measured = script("cpu"), []

    def measure_job(job, *_):
        if len(measured) == stops_after:
            raise KeyboardInterrupt
        measured.append((job.mode, job.compiles))
        return row(job.name, job.mode, 3, ["eager nchw", *["compiled nhwc"] * job.compiles])

    monkeypatch.setattr(cpu, "measure_job", measure_job)
    folders = {"folder": tmp_path, "out": tmp_path / "out"}
    options = argparse.Namespace(only="^mba_aspp/", skip=None, again=False, **folders)
    turns, stops_after = SimpleNamespace(alone=nullcontext), 1
    with pytest.raises(KeyboardInterrupt):
        cpu.work(options, turns)
    (saved,) = [json.loads(path.read_text()) for path in options.out.iterdir()]
    assert len(saved["results"]) == 1 and "mpfa/2x2048x41x41 train" in saved["pending"]
    stops_after = None
    assert cpu.work(options, turns) == cpu.work(options, turns) == 0
    assert len(measured) == len(set(measured)) == 4
