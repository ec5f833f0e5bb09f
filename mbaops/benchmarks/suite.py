"""Runs named cases, and prints and saves each result as it comes."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from mbaops import native
from mbaops.atomic import write_file
from mbaops.benchmarks.case import Case, select
from mbaops.benchmarks.contenders import Setting
from mbaops.benchmarks.harness import Result, measure
from mbaops.errors import InputError

_ROW = "{:<34} {:<7} {:>8} {:>8} {:>8} {:<13} {:>6} {:>6} {:>7} {:>13}"
HEADER = _ROW.format(
    "case",
    "mode",
    "nchw ms",
    "nhwc ms",
    "peer ms",
    "fastest peer",
    "ratio",
    "target",
    "floor",
    "MB ours/eager",
)


def format_row(result: Result) -> str:
    """One line of the table under ``HEADER``."""
    times = (*list(result.ours.values())[:2], result.peers[result.fastest_peer])
    return _ROW.format(
        result.name,
        result.mode,
        *(f"{time:.4g}" for time in times),
        result.fastest_peer,
        f"{result.ratio:.2f}x",
        f"{result.target:g}x" if result.target else "",
        f"{result.floor:.3g}",
        f"{result.our_memory:.1f}/{result.eager_memory:.1f}",
    ) + f"  {result.wall_ratio:.2f}x back to back" * bool(result.wall)


def describe_machine(device: str) -> str:
    """The hardware and the torch that figures belong to."""
    if device != "cpu":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    return (
        f"{native.processor()}, {native.instruction_set}, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}"
    )


def measure_case(case: Case, setting: Setting, quick: bool = False) -> Result:
    """Builds a case from a fixed seed and measures it."""
    torch.manual_seed(0)
    result = measure(case.name, case.build(), setting, quick)
    if setting == Setting(setting.train):
        result.target = case.targets[result.mode]
    return result


def run(
    names: Sequence[str] = (),
    quick: bool = False,
    json_path: Path | None = None,
    device: str | None = None,
    dtype: str = "float32",
    modes: Sequence[str] = ("forward", "train"),
) -> list[Result]:
    """Times the named cases or families, or all of them, on the GPU if there is one."""
    cases = select(names)
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device not in ("cpu", "cuda") or (device == "cuda" and not torch.cuda.is_available()):
        raise InputError(f"the device must be cpu, or cuda where there is a GPU; got {device!r}")
    if dtype not in ("float32", "bfloat16", "float16"):
        raise InputError(f"the dtype must be float32, bfloat16 or float16; got {dtype!r}")
    machine = describe_machine(device)
    print(f"{machine}, {dtype}" + ("; peers: eager PyTorch only" if quick else ""))
    print(HEADER, flush=True)
    results = []
    for case in cases:
        for mode in (mode for mode in case.targets if mode in modes):
            setting = Setting(mode == "train", device, getattr(torch, dtype))
            results.append(measure_case(case, setting, quick))
            print(format_row(results[-1]), flush=True)
            if json_path:
                rows = [asdict(result) for result in results]
                record = {"machine": machine, "dtype": dtype, "quick": quick, "results": rows}
                write_file(json_path, json.dumps(record, indent=1) + "\n", follow=True)
    return results
