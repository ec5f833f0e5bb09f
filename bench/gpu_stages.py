"""The stages of gpu.py that train or time. Each saves every row of its results as it comes.

A stage skips the rows that an earlier run into the same folder has finished, so one that ran out of
time can be continued. Several processes may share a stage's rows, and take turns to time them.
"""

import argparse
import ctypes
import json
import re
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from bench.gpu_turns import Turns
from mbaops import native
from mbaops.atomic import write_file
from mbaops.benchmarks.case import Case, Workload, select
from mbaops.benchmarks.contenders import Setting, our_steps
from mbaops.benchmarks.harness import check_results, measure
from mbaops.benchmarks.suite import describe_machine
from mbaops.benchmarks.tiles import chosen_tile, tile_choices
from mbaops.benchmarks.timing import time_in_turns
from mbaops.selection import explain

#: The least ratio to the fastest peer on an H100, by family, in the order of timing.
TARGETS = {
    "depthwise": 2.0,
    "carafe": 2.0,
    "carafe_from_logits": 2.0,
    "cap_concat": 2.0,
    "loss": 4.0,
    "mrb": 1.5,
    "omrb": 1.5,
    "espnet": 2.0,
    "espnet_dbaspp": 2.0,
    "mba_aspp": 1.3,
}
#: These families also meet their target at 80% of the bandwidth of a copy.
COPYING = ("depthwise", "cap_concat")
#: The cases that time a tile choice, or all of an op's, where they are not named after the op.
SWEPT_ON = {
    "depthwise.halving_strip_rows": "depthwise/8x96x112x112",
    "depthwise.strided_strip_rows": "depthwise/8x96x112x112",
    "mrb_hidden": "mrb",
    "upsample_cross_entropy": "loss",
    "norm_act": "norm_prelu",
    "esp_pyramid": "esp/",
    "mrb.chunks": "mrb/2x256",
}
REHEARSED_CASE = "depthwise/1x16x16x16"

Row = dict[str, Any]
Tasks = Iterator[tuple[str, Callable[[], Row]]]
Alone = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class Job:
    case: Case
    setting: Setting
    batch: int | None  # in place of the case's own

    def __str__(self) -> str:
        mode = "train" if self.setting.train else "forward"
        dtype = str(self.setting.dtype).removeprefix("torch.")
        return f"{self.case.name} {mode} {dtype} batch {self.batch or 'as named'}"

    def build(self) -> Workload:
        torch.manual_seed(0)
        with torch.device(self.setting.device):  # a GPU draws large inputs far sooner
            workload = self.case.build()
        own = next(len(tensor) for tensor in workload.inputs if tensor.dim() == 4)
        if self.batch is None:
            return workload
        images = torch.arange(self.batch) % own
        inputs = [t[images] if t.dim() >= 3 and len(t) == own else t for t in workload.inputs]
        flops = workload.flops and workload.flops * self.batch / own
        return replace(workload, inputs=inputs, flops=flops)


def family(case: Case) -> str:
    return case.name.split("/")[0]


def jobs(rehearse: bool) -> list[Job]:
    """One job of each family in turn, in both dtypes. Those with a target come first.

    A family starts with its first case of each mode, at batch 16 and then as named.
    """
    if rehearse:
        return [Job(*select([REHEARSED_CASE]), Setting(True), batch=2)]
    cases, turns = select([]), []
    for place, name in enumerate(dict.fromkeys([*TARGETS, *map(family, cases)])):
        for mode in ("forward", "train"):
            own = [case for case in cases if family(case) == name and mode in case.targets]
            for turn, (case, batch) in enumerate(product(own, (16, None))):
                for dtype in (torch.bfloat16, torch.float32):
                    job = Job(case, Setting(mode == "train", "cuda", dtype), batch)
                    turns.append(((turn + 2 * (name not in TARGETS), place), job))
    return [job for _, job in sorted(turns, key=lambda entry: entry[0])]


def training(options: argparse.Namespace) -> Tasks:
    from bench.gpu_training import train_beside_stock as train

    if options.rehearse:
        yield "espnet_dbaspp", partial(train, "espnet_dbaspp", torch.float32, "cpu", 3, 32)
        return
    for name in ("espnet_dbaspp", "deeplabv3plus_mba"):
        for dtype in (torch.bfloat16, torch.float32):
            yield f"{name} {dtype}", partial(train, name, dtype, "cuda", 20, 128)


def commands(options: argparse.Namespace) -> Tasks:
    from bench.gpu_training import run_commands

    if options.rehearse:
        yield "deeplabv3plus_mba", partial(run_commands, "deeplabv3plus_mba", "32", "cpu", 2)
        return
    for name, precision in (("espnet_dbaspp", "auto"), ("deeplabv3plus_mba", "fp16")):
        yield f"{name} {precision}", partial(run_commands, name, precision, "cuda", 60)


def sweep(library: ctypes.CDLL, choice: str, job: Job) -> Row:
    workload, times = job.build(), {}
    steps = our_steps(workload, job.setting)
    emulator = Path(library._name) if job.setting.device == "cpu" else None
    for value in tile_choices(library)[choice]:
        backend = native.attached(emulator) if emulator else nullcontext()
        with backend, chosen_tile(library, choice, value):
            check_results(f"{choice} = {value}", workload, job.setting, steps)
            seconds = time_in_turns(steps, job.setting.device, 0)
        times[value] = {layout: round(1e3 * time, 4) for layout, time in seconds.items()}
    cells = (f"{value}: {'/'.join(map(str, ms.values()))}" for value, ms in times.items())
    return {"line": "nchw/nhwc ms with " + ", ".join(cells), "milliseconds": times}


def swept_jobs(choice: str, rehearse: bool) -> list[Job]:
    op = choice.split(".")[0]
    prefix = SWEPT_ON.get(choice) or SWEPT_ON.get(op, op)
    return [job for job in jobs(rehearse) if job.case.name.startswith(prefix)]


def tiles(options: argparse.Namespace) -> Tasks:
    """Every choice on its op's first job, then every choice on the second, up to the eighth."""
    if options.rehearse:
        from python_tests.emulator.library import load

        path = Path(load()._name)
    else:
        path = native.library_path("cuda")
    library = ctypes.CDLL(path)
    for rank in range(8):
        for choice in tile_choices(library):
            for job in swept_jobs(choice, options.rehearse)[rank : rank + 1]:
                yield f"{choice} on {job}", partial(sweep, library, choice, job)


def benchmark(job: Job, quick: bool, alone: Alone) -> Row:
    workload, kind = job.build(), family(job.case)
    result = measure(job.case.name, workload, job.setting, quick, alone)
    result.target, ours = TARGETS.get(kind), min(result.ours.values())
    share = result.floor / ours
    with explain() as decisions:
        for step in our_steps(workload, job.setting).values():
            step()
    line = (
        f"{ours:.3g} ms, {result.ratio:.2f}x {result.fastest_peer} "
        f"(target {result.target or 1:g}x), "
        f"{result.wall_ratio:.2f}x back to back, {share:.0%} of the hardware's limit"
    )
    return {
        "line": line,
        "ratio": result.ratio,
        "wall_ratio": result.wall_ratio,
        "share_of_limit": share,
        "meets_target": result.ratio >= (result.target or 1) or (kind in COPYING and share >= 0.8),
        "only_stock": all(decision.candidate == "stock" for decision in decisions),
        "candidates": sorted({f"{d.op} {d.candidate}" for d in decisions}),
        **asdict(result),
    }


def benchmarks(options: argparse.Namespace) -> Tasks:
    """Beside eager PyTorch, that is cuDNN, and mmcv where it is installed."""
    done = saved_rows(options.out / "compiled.json", options.machine)
    for job in jobs(options.rehearse):
        if "ratio" not in done.get(str(job), {}) or options.rehearse:
            yield str(job), partial(benchmark, job, True, options.alone)


def compiled(options: argparse.Namespace) -> Tasks:
    """Beside torch.compile too."""
    for job in jobs(options.rehearse):
        yield str(job), partial(benchmark, job, options.rehearse, options.alone)


STAGES = {
    "training": training,
    "commands": commands,
    "tiles": tiles,
    "benchmarks": benchmarks,
    "compiled": compiled,
}


def gpu_is_usable() -> bool:
    """After a fault in a kernel, every CUDA call of the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def saved_rows(path: Path, machine: str) -> dict[str, Row]:
    saved = json.loads(path.read_text()) if path.exists() else {}
    return saved["rows"] if saved.get("machine") == machine else {}


def run(
    tasks: Tasks, path: Path, machine: str, seconds: float, needs_all: bool, turns: Turns
) -> bool:
    """Runs the unfinished tasks while time lasts, past any that fails.

    Returns whether none failed, and with ``needs_all`` whether there was time for all.
    """
    deadline, skipped, rows = time.monotonic() + seconds, 0, saved_rows(path, machine)
    # Earlier failures go last, because one may leave the GPU unusable to this process.
    for name, task in sorted(tasks, key=lambda named: named[0] in rows):
        if name in rows and not rows[name].get("failed"):
            continue
        if time.monotonic() > deadline:
            skipped += 1
            continue
        if not turns.claim(name):
            continue
        try:
            row = task()
        except torch.OutOfMemoryError:
            row = {"line": "too large for this card", "failed": needs_all}
        except Exception as error:
            traceback.print_exc()
            row = {"line": f"FAILED: {error!r}"[:300], "failed": True}
            deadline = deadline if gpu_is_usable() else 0
        print(f"{name}: {row['line']}")
        with turns.locked():
            rows = saved_rows(path, machine) | {name: row}
            write_file(path, json.dumps({"machine": machine, "rows": rows}, indent=1) + "\n")
    failed = sum(bool(row.get("failed")) for row in rows.values())
    print(f"{len(rows) - failed} rows done, {failed} failed, {skipped} left for another run")
    return not (failed or (needs_all and skipped))


@contextmanager
def _alone(turns: Turns) -> Iterator[None]:
    """Also gives the card's memory back, which all processes share."""
    torch.cuda.empty_cache()
    with turns.alone():
        try:
            yield
        finally:
            torch.cuda.empty_cache()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--only", default="")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if not options.rehearse and not native.describe()["cuda kernels"].startswith("on"):
        sys.exit(f"the CUDA kernels are {native.describe()['cuda kernels']}")
    is_check = options.stage in ("training", "commands")
    torch.backends.cudnn.benchmark = not is_check
    warnings.filterwarnings("error", "mbaops.*failed its check")
    options.machine = describe_machine("cpu" if options.rehearse else "cuda")
    path = options.out / f"{options.stage}.json"
    # The margin is for the imports above and for the last task.
    seconds = options.seconds if is_check else 0.95 * options.seconds - 8
    with Turns(options.out / "turns") as turns:
        options.alone = partial(_alone, turns)
        tasks = STAGES[options.stage](options)
        chosen = (task for task in tasks if is_check or re.search(options.only, task[0]))
        return int(not run(chosen, path, options.machine, seconds, is_check, turns))


if __name__ == "__main__":
    sys.exit(main())
