"""Writes the docs' tables and the chart from bench/results: python bench/report.py [ARCHIVE]

An archive of bench/gpu.py is first added to those results. A table replaces what stands between
`<!-- name -->` and `<!-- end -->` in a page.
"""

import argparse
import json
import re
import statistics
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import gpu_report
from matplotlib.figure import Figure
from sweep import is_loss

from mbaops.atomic import write_file
from mbaops.benchmarks.harness import Result

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "docs" / "speed.md", ROOT / "docs" / "accuracy.md", ROOT / "docs" / "cuda.md"]
GPU_RESULTS = ROOT / "bench" / "results" / "gpu"
CHARTED = {
    "depthwise/2x2048x33x33-k3-s1-r12": "depthwise 3x3, rate 12",
    "depthwise/2x256x64x128-k3-s1-r1": "depthwise 3x3, rate 1",
    "carafe/2x256x50x84-k5-s2": "CARAFE",
    "loss/4x21x129x129-to-513": "upsample + loss",
    "cap_concat/10x8x256x33x33": "CAP concat",
    "mrb/2x256x33x33": "MRB",
    "mba_aspp/": "MBA-ASPP",
    "deeplabv3plus_mba/": "DeepLabV3+ MBA",
    "espnet/": "ESPNet",
    "espnet_dbaspp/": "improved ESPNet",
    "mpfa/": "MPFA",
    "patch/smp_mobilenet_v2": "patched smp DeepLabV3+",
}


def _load(name: str) -> Any:
    return json.loads((ROOT / "bench" / "results" / f"{name}.json").read_text())


def _table(header: str, rows: Iterable[Iterable[Any]]) -> str:
    lines = [header, "---|" * header.count("|") + "---", *(" | ".join(map(str, r)) for r in rows)]
    return "\n".join(f"| {line} |" for line in lines)


def _ms(time: float) -> str:
    return f"{time:.0f}" if time >= 100 else f"{time:.3g}"


def speed_table(results: list[Result]) -> str:
    return _table(
        "Case | Mode | NCHW | NHWC | Fastest peer | Ratio | Target | Floor | MB, ours / eager",
        (
            (
                f"`{r.name}`",
                r.mode,
                *map(_ms, r.ours.values()),
                f"{_ms(r.peers[r.fastest_peer])} {r.fastest_peer}",
                f"{r.ratio:.2f}" + (" **miss**" if r.ratio < (r.target or 0) else ""),
                f"{r.target:g}",
                _ms(r.floor),
                f"{r.our_memory:.0f} / {r.eager_memory:.0f}",
            )
            for r in results
        ),
    )


def frames_table(results: list[Result]) -> str:
    frames = [r for r in results if r.name.startswith("espnet") and r.mode == "forward"]
    return _table(
        "Model | Size | Frames a second",
        ((*r.name.split("/1x3x"), f"{1e3 / min(r.ours.values()):.1f}") for r in frames),
    )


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


def draw_chart(results: list[Result], machine: str, path: Path) -> None:
    """For each charted case and mode, the worst ratio among its sizes."""
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    for mode, label, shift in (("forward", "inference", -0.2), ("train", "training step", 0.2)):
        worst = {
            row + shift: min(ratios)
            for row, name in enumerate(CHARTED)
            if (ratios := [r.ratio for r in results if r.name.startswith(name) and r.mode == mode])
        }
        bars = axes.barh(list(worst), [v - 1 for v in worst.values()], 0.38, left=1, label=label)
        axes.bar_label(bars, [f"{v:.3g}x" for v in worst.values()], padding=2, fontsize=8)
    ticks = [1, 2, 5, 10, 20, 50]
    axes.set(xscale="log", xlim=(0.7, None), xlabel="speed relative to the fastest peer")
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(CHARTED)), CHARTED.values())
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_title(f"{machine}, float32", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)


def filled(page: Path) -> str:
    """The page's text with its tables as the results give them."""
    tables = {
        "speed": lambda: speed_table(speed_results()),
        "frames": lambda: frames_table(speed_results()),
        "sweep": lambda: sweep_table(_load("sweep")["results"]),
        "accuracy": lambda: accuracy_table(_load("accuracy")),
        "gpu": lambda: gpu_tables(
            [json.loads(p.read_text()) for p in sorted(GPU_RESULTS.glob("*.json"))]
        ),
    }
    return re.sub(
        r"<!-- (\w+) -->.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n{tables[found[1]]()}\n<!-- end -->",
        page.read_text(),
        flags=re.DOTALL,
    )


def speed_results() -> list[Result]:
    record = _load("cpu")
    if record["quick"]:
        raise SystemExit("the tables need every peer: run mbaops bench without --quick")
    return [Result(**row) for row in record["results"]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Writes the docs' tables and the chart.")
    parser.add_argument("archive", nargs="?", type=Path, help="results of bench/gpu.py to add")
    if archive := parser.parse_args().archive:
        print(add_archive(archive))
    for page in PAGES:
        write_file(page, filled(page))
    draw_chart(speed_results(), _load("cpu")["machine"], ROOT / "docs" / "speed.png")
