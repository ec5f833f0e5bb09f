"""Looks for cases where mbaops loses to eager PyTorch in the same layout, dtype and thread count.

python bench/sweep.py [FAMILY...] [--seed 0] [--rounds 4] [--json FILE]
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import torch
from sweep_draws import FAMILIES

from mbaops.benchmarks.contenders import LAYOUTS, Setting, make_step
from mbaops.benchmarks.suite import describe_machine
from mbaops.benchmarks.timing import time_in_turns

# Multiply-adds a case may take. Stock's half-precision paths can be a hundred times slower.
_BUDGETS = {"float32": 3e9, "bfloat16": 3e8, "float16": 3e7, "float64": 1e8}


def is_loss(row: dict[str, Any]) -> bool:
    """More than 5% and more than 10 µs slower than stock."""
    return bool(row["ours"] > max(1.05 * row["stock"], row["stock"] + 0.01))


def _measure(family: str, key: str, all_threads: int) -> dict[str, Any]:
    rng = Random(key)
    torch.manual_seed(0)
    dtype = rng.choices(list(_BUDGETS), [6, 2, 1, 1])[0]
    layout, threads = rng.choice(list(LAYOUTS)), rng.choice([1, all_threads, all_threads])
    case, workload = FAMILIES[family][0](rng, _BUDGETS[dtype])
    train = rng.random() < 0.5 and family != "argmax"
    if dtype == "float64" and isinstance(workload.ours, torch.nn.Module):
        workload.ours.double()
    torch.set_num_threads(threads)
    given = workload.inputs, Setting(train, "cpu", getattr(torch, dtype)), LAYOUTS[layout]
    steps = {
        "ours": make_step(workload.ours, *given),
        "stock": make_step(workload.stock, *given, stock=True),
    }
    row: dict[str, Any] = {"family": family, "case": case, "dtype": dtype, "layout": layout}
    row |= {"mode": "train" if train else "forward", "threads": threads}
    for seconds in (0, 0.5):  # an apparent loss is timed again, for longer
        row |= {name: round(1e3 * t, 4) for name, t in time_in_turns(steps, "cpu", seconds).items()}
        if not is_loss(row):
            break
    return row


def sweep(families: list[str], seed: int, rounds: int) -> Iterator[dict[str, Any]]:
    """Yields each case's settings and both times in milliseconds."""
    threads = torch.get_num_threads()
    for family in families or FAMILIES:
        for index in range(rounds * FAMILIES[family][1]):
            yield _measure(family, f"{seed} {family} {index}", threads)
    torch.set_num_threads(threads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=4, help="36 cases each")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    record = {"machine": describe_machine("cpu"), "seed": arguments.seed, "results": (rows := [])}
    for row in sweep(arguments.families, arguments.seed, arguments.rounds):
        rows.append(row)
        verdict = "LOSS" if is_loss(row) else "    "
        print(f"{verdict} {row['stock'] / row['ours']:6.2f}x", *row.values(), flush=True)
    print(f"{sum(map(is_loss, rows))} of {len(rows)} cases lose")
    if arguments.json:
        arguments.json.write_text(json.dumps(record, indent=0) + "\n")


if __name__ == "__main__":
    main()
