"""Looks for cases where mbaops loses to eager PyTorch in the same layout, dtype and thread count.

python bench/sweep.py [FAMILY...] [--seeds 0 ...] [--rounds 8] [--json FILE]
"""

import argparse
import json
import math
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import torch
from sweep_commands import COMMANDS, draw_command
from sweep_draws import FAMILIES
from sweep_networks import NETWORKS

import mbaops
from mbaops.benchmarks.contenders import LAYOUTS, Setting, make_step
from mbaops.benchmarks.suite import describe_machine
from mbaops.benchmarks.timing import Step, time_in_turns

Row = dict[str, Any]

# Multiply-adds a case may take. Stock's half-precision paths can be a hundred times slower.
_BUDGETS = {"float32": 3e9, "bfloat16": 3e8, "float16": 3e7, "float64": 1e8}
# Cases in a round. The commands come last, since they change the allocator's settings for good.
_SHARES = {
    **{name: share for name, (_, share) in FAMILIES.items()},
    **dict.fromkeys(NETWORKS, 1),
    **dict.fromkeys(COMMANDS, 0.25),
}
_TURN_SECONDS = 0.005


def is_loss(row: Row) -> bool:
    """More than 5% and more than 10 µs slower than stock."""
    return bool(row["ours"] > max(1.05 * row["stock"], row["stock"] + 0.01))


def _draw_workload(family: str, rng: Random, all_threads: int) -> tuple[Row, dict[str, Step]]:
    dtype = "float32" if family in NETWORKS else rng.choices(list(_BUDGETS), [6, 2, 1, 1])[0]
    layout, threads = rng.choice(list(LAYOUTS)), rng.choice([1, all_threads, all_threads])
    mode = "train" if rng.random() < 0.5 and family != "argmax" else "forward"
    if family in NETWORKS:
        case, workload = NETWORKS[family](rng, mode == "train")
    else:
        case, workload = FAMILIES[family][0](rng, _BUDGETS[dtype])
    if isinstance(workload.ours, torch.nn.Module):
        mode = "frozen" if mode == "forward" and rng.random() < 0.4 else mode
        if dtype == "float64":
            workload.ours.double()
            workload.stock.double()
    given = workload.inputs, Setting(mode == "train", "cpu", getattr(torch, dtype)), LAYOUTS[layout]
    options = {"transform": mbaops.freeze} if mode == "frozen" else {}
    steps = {
        "ours": make_step(workload.ours, *given, **options),
        "stock": make_step(workload.stock, *given, stock=True),
    }
    return {"case": case, "setting": f"{dtype} {layout} {mode}", "threads": threads}, steps


def _turn(step: Step, seconds: float) -> float:
    """The median time of a call, among one or as many as fill `seconds`."""
    times: list[float] = []
    while sum(times) <= seconds:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _screen(steps: dict[str, Step]) -> dict[str, float]:
    """Median times of three turns, or of fewer if even stock's fastest one is clearly slower."""
    samples = {name: [_turn(step, 0)] for name, step in steps.items()}  # These only warm up.
    for margin in (1.5, 1.2, 1):
        for name, step in steps.items():
            samples[name].append(_turn(step, _TURN_SECONDS))
        times = {name: statistics.median(own[1:]) for name, own in samples.items()}
        if min(samples["stock"]) > margin * times["ours"]:
            break
    return times


def _milliseconds(times: dict[str, float]) -> Row:
    return {name: round(1e3 * seconds, 4) for name, seconds in times.items()}


def _measure(family: str, key: str, all_threads: int) -> Row:
    rng = Random(key)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if family in COMMANDS:
            case, steps = draw_command(family, rng, Path(folder))
            row = {"case": case, "setting": "float32", "threads": rng.choice([1, all_threads])}
        else:
            row, steps = _draw_workload(family, rng, all_threads)
        torch.set_num_threads(row["threads"])
        times = _milliseconds(_screen(steps))
        if is_loss(times):
            times = _milliseconds(time_in_turns(steps, "cpu", 0.5))
    torch.set_num_threads(all_threads)
    return {"family": family} | row | times


def sweep(families: list[str], seeds: list[int], rounds: int) -> Iterator[Row]:
    """Yields each case's settings and both times in milliseconds, family by family."""
    for family in families or _SHARES:
        for seed in seeds:
            for index in range(math.ceil(rounds * _SHARES[family])):
                yield _measure(family, f"{seed} {family} {index}", torch.get_num_threads())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(_SHARES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--rounds", type=int, default=8, help="each draws about 44 cases a seed")
    parser.add_argument("--json", type=Path, help="is written after each case")
    arguments = parser.parse_args()
    rows: list[Row] = []
    record = {"machine": describe_machine("cpu"), "seeds": arguments.seeds, "results": rows}
    for row in sweep(arguments.families, arguments.seeds, arguments.rounds):
        rows.append(row)
        verdict = "LOSS" if is_loss(row) else "    "
        print(f"{verdict} {row['stock'] / row['ours']:6.2f}x", *row.values(), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(record, indent=0) + "\n")
    print(f"{sum(map(is_loss, rows))} of {len(rows)} cases lose")


if __name__ == "__main__":
    main()
