"""Writes the docs' tables and the chart from bench/results: python bench/report.py [ARCHIVE]

An archive of bench/gpu.py is first added to those results. A table replaces what stands between
`<!-- name -->` and `<!-- end -->` in a page. The README's table keeps its words, and gets figures.
"""

import argparse
import json
import re
import statistics
from collections.abc import Callable, Iterable
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import gpu_report
from matplotlib.figure import Figure
from sweep import is_loss

from mbaops.atomic import write_file
from mbaops.benchmarks.harness import Result
from mbaops.benchmarks.runtimes import INT8

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs" / f"{p}.md" for p in ("speed", "which-model", "cuda"))]
RESULTS = ROOT / "bench" / "results"
GPU_RESULTS = RESULTS / "gpu"
CHART = ROOT / "docs" / "speed.png"
#: The chart's groups. A row belongs to the first whose pattern its name starts with.
GROUPS = {
    "depthwise, rate 12 or 16": r"depthwise/.*-r1\d$",
    "depthwise, other": "depthwise/",
    "dense 3x3": "dense_conv/",
    "CARAFE": "carafe",
    "upsample + loss or argmax": "loss/|argmax/",
    "CAP concat": "cap_concat/",
    "MRB and OMRB": "o?mrb/",
    "ASPP": "aspp/",
    "MBA-ASPP": "mba_aspp/",
    "DeepLabV3+ MBA": "deeplabv3plus_mba/",
    "ESPNet": "espnet/",
    "improved ESPNet": "espnet_dbaspp/",
    "the ESPNets' blocks": "esp/|dbaspp/|norm_prelu/",
    "MPFA": "mpfa/",
    "patched mobile networks": "patch/.*(mobilenet|efficientnet)",
    "other patched networks": "patch/",
}
#: The cases behind each row of the README's table, by the first name in that row.
HEADLINES = {
    "patch": "patch/",
    "depthwise_conv2d": "depthwise/",
    "carafe": "carafe",
    "upsample_cross_entropy": "loss/|argmax/",
    "cap_concat": "cap_concat/",
    "MRB": "mrb/",
    "OMRB": "omrb/",
    "MBAASPP": "mba_aspp/",
    "ESP": "esp/",
    "DBASPP": "dbaspp/",
    "MPFA": "mpfa/",
}
_NOT_MEASURED = "These figures have not been measured."
MODES = {"forward": "inference", "train": "training step"}
_INSTRUCTION_SETS = {"avx512": "AVX-512", "avx2": "AVX2", "neon": "NEON"}


class Run(NamedTuple):
    """One instruction set's results. `pending` names the rows that its run did not reach."""

    title: str
    machine: str
    results: list[Result]
    exports: list[Result]
    pending: list[str]


def cpu_runs() -> list[Run]:
    runs = []
    for isa, title in _INSTRUCTION_SETS.items():
        if (RESULTS / f"cpu-{isa}.json").exists():
            record = _load(f"cpu-{isa}")
            rows = [Result(**row) for row in record["results"]]
            exports = [r for r in rows if r.name.startswith("onnx/")]
            results = [r for r in rows if r not in exports]
            runs.append(Run(title, record["machine"], results, exports, record["pending"]))
    return runs


def _load(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text())


def _from_file(name: str, lay_out: Callable[[Any], str]) -> str:
    return lay_out(_load(name)) if (RESULTS / f"{name}.json").exists() else ""


def _table(header: str, rows: Iterable[Iterable[Any]]) -> str:
    lines = [header, "---|" * header.count("|") + "---", *(" | ".join(map(str, r)) for r in rows)]
    return "\n".join(f"| {line} |" for line in lines)


def _ms(time: float) -> str:
    return f"{time:.0f}" if time >= 100 else f"{time:.3g}"


def _ratio(r: Result) -> str:
    verdict = " **loss**" if r.ratio < 1 else " **miss**" if r.ratio < (r.target or 0) else ""
    return f"{r.ratio:.2f}{verdict}"


def absent_peers(r: Result) -> list[str]:
    """The peers of the method that were not timed in this row."""
    timed = {name.split()[0] for name in (*r.peers, *r.beside) if name != INT8}
    wanted = ["eager", "compiled", *["onnxruntime", "openvino"] * (r.mode == "forward")]
    return [name for name in wanted if name not in timed]


def _span(rows: list[Result]) -> str:
    """From the lowest ratio to the highest. A star says that some peer was not run."""
    if not rows:
        return "not measured"
    ratios = min(r.ratio for r in rows), max(r.ratio for r in rows)
    ends = dict.fromkeys(f"{v:.{0 if v >= 10 else 1 if v >= 1 else 2}f}" for v in ratios)
    return "-".join(ends) + "x" + r"\*" * any(map(absent_peers, rows))


def headline_table(old: str, runs: list[Run]) -> str:
    """The table in `old` with new figures in its last two columns, and a line on their source."""
    header, rule, *rows = (line for line in old.splitlines() if line.startswith("|"))
    lines, results = [header, rule], [r for run in runs for r in run.results]
    for row in rows:
        own = [r for r in results if re.match(HEADLINES[row.split("`")[1]], r.name)]
        spans = (_span([r for r in own if r.mode == mode]) for mode in MODES)
        lines.append(f"{row.rsplit('|', 3)[0]}| {' | '.join(spans)} |")
    table, sets = "\n".join(lines), " and ".join(run.title for run in runs)
    source = f"Each range spans the [benchmark's cases](docs/speed.md), in float32 with {sets}."
    if "x\\*" in table:
        source += "\nA starred figure may be too high, since some alternative was not timed."
    return f"{table}\n\n{source}"


def speed_tables(runs: list[Run]) -> str:
    header = (
        "Case | Mode | NCHW | NHWC | Fastest peer | Ratio | Target | Floor | MB, ours / eager"
        " | Not counted | Peers not run"
    )
    parts = []
    for run in runs:
        rows = (
            (
                f"`{r.name}`",
                r.mode,
                *map(_ms, r.ours.values()),
                f"{_ms(r.peers[r.fastest_peer])} {r.fastest_peer}",
                _ratio(r),
                f"{r.target:g}",
                _ms(r.floor),
                f"{r.our_memory:.0f} / {r.eager_memory:.0f}",
                ", ".join(f"{_ms(time)} {name}" for name, time in r.beside.items()),
                ", ".join(absent_peers(r)),
            )
            for r in run.results
        )
        parts += [f"### {run.title}", f"{run.machine}.", _table(header, rows)]
        if run.pending:
            parts.append("Not measured: " + ", ".join(f"`{row}`" for row in run.pending) + ".")
    return "\n\n".join(parts)


def export_table(runs: list[Run]) -> str:
    rows = [
        (f"`{r.name}`", *map(_ms, (*r.ours.values(), *r.peers.values())), _ratio(r), r.target)
        for run in runs
        for r in run.exports
    ]
    header = "Case | `mbaops export` | Stock export | Ratio | Target"
    return _table(header, rows) if rows else ""


def models_table(record: dict[str, Any]) -> str:
    rows = (
        (
            f"`{name}`",
            row.get("backbone", "none"),
            f"{row['parameters'] / 1e6:.2f} M",
            *(f"{_ms(row[mode])} ms" for mode in MODES),
        )
        for name, row in record["results"].items()
    )
    table = _table("Model | Backbone | Parameters | Inference | Training step", rows)
    return f"{table}\n\n{record['machine']}."


def smp_table(record: dict[str, Any]) -> str:
    rows = (
        (name, _ms(1e3 * t["mbaops"]), *(f"{t[p] / t['mbaops']:.2f}" for p in ("plain", "tuned")))
        for name, t in record["seconds"].items()
    )
    table = _table("Network | Our step, ms | Ratio to plain | Ratio to tuned", rows)
    setting = "{machine}. Batches of {batch} crops of {crop}x{crop}.".format_map(record)
    return f"{table}\n\n{setting}"


def sweep_table(rows: list[dict[str, Any]]) -> str:
    summary = []
    for family, cases in groupby(rows, lambda row: row["family"]):
        ratios = [(row["stock"] / row["ours"], is_loss(row)) for row in cases]
        median, worst = statistics.median(ratio for ratio, _ in ratios), min(ratios)[0]
        summary.append(
            (family, len(ratios), f"{median:.1f}", f"{worst:.2f}", sum(lost for _, lost in ratios))
        )
    table = _table("Family | Cases | Median ratio | Worst ratio | Losses", summary)
    losses = [
        (
            r["family"],
            f"`{r['case']}`",
            r["setting"],
            r["threads"],
            _ms(r["ours"]),
            _ms(r["stock"]),
        )
        for r in filter(is_loss, rows)
    ]
    header = "Loses in | Case | Setting | Threads | Ours | Stock"
    return f"{table}\n\n{_table(header, losses)}" if losses else table


def sweep_tables() -> str:
    parts = []
    for record in (_load(path.stem) for path in sorted(RESULTS.glob("sweep*.json"))):
        seeds = ", ".join(map(str, record["seeds"]))
        parts += [f"{record['machine']}. Seeds: {seeds}.", sweep_table(record["results"])]
    return "\n\n".join(parts)


def accuracy_table(runs: dict[str, list[dict[str, Any]]]) -> str:
    return _table(
        "Flags of `mbaops train` | Seeds | mIoU | MPA | FWIoU",
        (
            (
                f"`{seeds[0]['flags']}`",
                len(seeds),
                *(
                    f"{statistics.mean(s[key] for s in seeds):.3f}"
                    for key in ("miou", "mpa", "fwiou")
                ),
            )
            for seeds in runs.values()
        ),
    )


def gpu_tables(records: list[gpu_report.Record]) -> str:
    tables = []
    for record in records:
        tables += [
            gpu_report.heading(record),
            _table(gpu_report.HEADER, gpu_report.table_rows(record)),
        ]
    return "\n\n".join(tables) or "There are no results from a GPU yet."


def add_archive(path: Path) -> str:
    """Keeps an archive's results in place of any earlier ones of that machine; gives its table."""
    record = gpu_report.read_archive(path)
    table = gpu_tables([record])
    write_file(GPU_RESULTS / gpu_report.file_name(record), json.dumps(record, indent=1) + "\n")
    return table


def group_of(name: str) -> str:
    for group, pattern in GROUPS.items():
        if re.match(pattern, name):
            return group
    raise ValueError(f"no group of the chart takes {name}; add one to GROUPS")


def chart(runs: list[Run]) -> Figure:
    """For each instruction set, group and mode, the lowest ratio among the rows of the table."""
    figure = Figure(figsize=(10, 6.4), layout="constrained")
    panels = figure.subplots(1, len(runs), sharex=True, sharey=True, squeeze=False)[0]
    measured = {group_of(r.name) for run in runs for r in run.results}
    groups = [group for group in GROUPS if group in measured]
    ratios = [1, *(r.ratio for run in runs for r in run.results)]
    limits = min(ratios) / 1.8, max(ratios) * 1.8  # with room for the labels
    for axes, run in zip(panels, runs, strict=True):
        for (mode, label), shift in zip(MODES.items(), (-0.2, 0.2), strict=True):
            rows: dict[float, list[Result]] = {}
            for r in (r for r in run.results if r.mode == mode):
                rows.setdefault(groups.index(group_of(r.name)) + shift, []).append(r)
            worst = [min(r.ratio for r in own) for own in rows.values()]
            marks = ["*" * any(map(absent_peers, own)) for own in rows.values()]
            bars = axes.barh(list(rows), [v - 1 for v in worst], 0.38, left=1, label=label)
            labels = [f"{v:.2f}x{mark}" for v, mark in zip(worst, marks, strict=True)]
            axes.bar_label(bars, labels, padding=2, fontsize=8)
        axes.set(xscale="log", xlim=limits, title=f"{run.title}, float32")
        ticks = [tick for tick in (0.5, 1, 2, 5, 10, 20, 50) if limits[0] < tick < limits[1]]
        axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
        axes.minorticks_off()
        axes.axvline(1, color="black", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(groups)), groups)
    panels[0].invert_yaxis()
    panels[-1].legend(loc="lower right", frameon=False)
    caption = "Speed relative to the fastest peer, in each group's worst measured case."
    if "*" in chart_labels(figure):
        caption += " * Some peer was not run."
    figure.supxlabel(caption, fontsize=10)
    return figure


def chart_labels(figure: Figure) -> str:
    """The picture stores these as text, by which a test tells that it is up to date."""
    return " ".join(label.get_text() for axes in figure.axes for label in axes.texts)


def filled(page: Path) -> str:
    """The page's text with its tables as the results give them."""
    tables: dict[str, Callable[[str], str]] = {
        "headlines": lambda old: headline_table(old, cpu_runs()),
        "speed": lambda _: speed_tables(cpu_runs()),
        "export": lambda _: export_table(cpu_runs()),
        "sweep": lambda _: sweep_tables(),
        "smp": lambda _: _from_file("smp_training", smp_table),
        "models": lambda _: _from_file("models", models_table),
        "accuracy": lambda _: _from_file("accuracy", accuracy_table),
        "gpu": lambda _: gpu_tables(
            [json.loads(p.read_text()) for p in sorted(GPU_RESULTS.glob("*.json"))]
        ),
    }
    return re.sub(
        r"(<!-- (\w+) -->)(.*?)<!-- end -->",
        lambda found: f"{found[1]}\n{tables[found[2]](found[3]) or _NOT_MEASURED}\n<!-- end -->",
        page.read_text("utf-8"),
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Writes the docs' tables and the chart.")
    parser.add_argument("archive", nargs="?", type=Path, help="results of bench/gpu.py to add")
    if archive := parser.parse_args().archive:
        print(add_archive(archive))
    for page in PAGES:
        write_file(page, filled(page))
    figure = chart(cpu_runs())
    figure.savefig(CHART, dpi=100, metadata={"Description": chart_labels(figure)})
