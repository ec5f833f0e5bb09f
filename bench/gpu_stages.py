"""The stages of gpu.py that train or time. Each saves every row of its results as it comes.

A stage skips the rows that an earlier run into the same folder has finished, so one that ran out of
time can be continued.
"""

import argparse
import copy
import ctypes
import json
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import mbaops
from mbaops import native
from mbaops.benchmarks.case import Case, Workload, select
from mbaops.benchmarks.contenders import Setting, our_steps, peer_steps
from mbaops.benchmarks.harness import measure
from mbaops.benchmarks.suite import describe_machine
from mbaops.benchmarks.tiles import chosen_tile, tile_choices
from mbaops.benchmarks.timing import time_in_turns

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
#: The cases that time a tile choice, or all of an op's, where they are not named after the op.
SWEPT_ON = {
    "depthwise.halving_strip_rows": "depthwise/8x96x112x112",
    "depthwise.strided_strip_rows": "depthwise/8x96x112x112",
    "mrb_hidden": "mrb",
    "upsample_cross_entropy": "loss",
    "norm_act": "norm_prelu",
    "esp_pyramid": "esp/",
    "mrb.rows": "mrb/1x64",
}
REHEARSED_CASE = "depthwise/1x16x16x16"

Row = dict[str, Any]
Tasks = Iterator[tuple[str, Callable[[], Row]]]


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
    """Those with a target first; among them, bfloat16 at batch 16 first."""
    if rehearse:
        return [Job(*select([REHEARSED_CASE]), Setting(True), batch=2)]
    order = [*TARGETS, *map(family, select([]))]
    cases = sorted(select([]), key=lambda case: order.index(family(case)))
    found = [
        Job(case, Setting(mode == "train", "cuda", dtype), batch)
        for dtype in (torch.bfloat16, torch.float32)
        for batch in (16, None)
        for case in cases
        for mode in case.targets
    ]
    return sorted(found, key=lambda job: family(job.case) not in TARGETS)


def train(name: str, dtype: torch.dtype, device: str, steps: int, size: int) -> Row:
    """Trains two copies of a model on the same batch, one fused and one on stock PyTorch."""
    torch.manual_seed(0)
    images = torch.nn.functional.interpolate(torch.randn(4, 3, 8, 8), size).to(device)
    labels, start = images.argmax(1), mbaops.create_model(name, 3).to(device)
    losses: dict[str, list[float]] = {"fused": [], "reference": []}
    for path, history in losses.items():
        torch.manual_seed(0)
        model = copy.deepcopy(start)
        optimiser = torch.optim.Adam(model.parameters(), 1e-3)
        with mbaops.use_reference() if path == "reference" else nullcontext():
            for _ in range(steps):
                with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
                    loss = mbaops.ops.upsample_cross_entropy(model.logits(images), labels)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                history.append(loss.item())
    fused, reference = losses.values()
    gap = max(abs(a - b) for a, b in zip(fused, reference, strict=True)) / reference[0]
    line = f"loss {fused[0]:.3f} to {fused[-1]:.3f}; reference {reference[-1]:.3f}; gap {gap:.1%}"
    return {"line": line, "failed": not (gap < 0.1 and fused[-1] < fused[0]), **losses}


def training(options: argparse.Namespace) -> Tasks:
    if options.rehearse:
        yield "espnet_dbaspp", partial(train, "espnet_dbaspp", torch.float32, "cpu", 3, 32)
        return
    for name in ("espnet_dbaspp", "deeplabv3plus_mba"):
        for dtype in (torch.bfloat16, torch.float32):
            yield f"{name} {dtype}", partial(train, name, dtype, "cuda", 20, 256)


def sweep(library: ctypes.CDLL, choice: str, job: Job) -> Row:
    steps, times = our_steps(job.build(), job.setting), {}
    emulator = Path(library._name) if job.setting.device == "cpu" else None
    for value in tile_choices(library)[choice]:
        backend = native.attached(emulator) if emulator else nullcontext()
        with backend, chosen_tile(library, choice, value):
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


def benchmark(job: Job, quick: bool) -> Row:
    result = measure(job.case.name, job.build(), job.setting, quick)
    result.target = TARGETS.get(family(job.case))
    of_floor = result.floor / min(result.ours.values())
    line = (
        f"{min(result.ours.values()):.3g} ms, {result.ratio:.2f}x {result.fastest_peer} "
        f"(target {result.target or 1:g}x), {of_floor:.0%} of the hardware's limit"
    )
    return {"line": line, "ratio": result.ratio, "share_of_limit": of_floor, **asdict(result)}


def benchmarks(options: argparse.Namespace) -> Tasks:
    """Beside eager PyTorch, that is cuDNN, and mmcv where it is installed."""
    for job in jobs(options.rehearse):
        yield str(job), partial(benchmark, job, quick=True)


def warm(job: Job, quick: bool) -> Row:
    for step in peer_steps(job.build(), job.setting, quick).values():
        step()
    return {"line": "compiled"}


def compile_peers(options: argparse.Namespace) -> Tasks:
    """Fills torch.compile's cache for one part of the jobs; the parts run side by side."""
    index, count = map(int, options.part.split("/"))
    for job in jobs(options.rehearse)[index::count]:
        yield str(job), partial(warm, job, quick=options.rehearse)


def compiled(options: argparse.Namespace) -> Tasks:
    """Beside torch.compile too."""
    for job in jobs(options.rehearse):
        yield str(job), partial(benchmark, job, quick=options.rehearse)


STAGES = {
    "training": training,
    "tiles": tiles,
    "benchmarks": benchmarks,
    "compile": compile_peers,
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


def run(tasks: Tasks, path: Path, machine: str, seconds: float) -> bool:
    """Runs the unfinished tasks while time lasts, past any that fails. Returns whether none did."""
    deadline, skipped = time.monotonic() + seconds, 0
    saved = json.loads(path.read_text()) if path.exists() else {}
    rows = saved["rows"] if saved.get("machine") == machine else {}
    # Earlier failures go last, because one may leave the GPU unusable to this process.
    for name, task in sorted(tasks, key=lambda named: named[0] in rows):
        if name in rows and not rows[name].get("failed"):
            continue
        if time.monotonic() > deadline:
            skipped += 1
            continue
        try:
            rows[name] = task()
        except Exception as error:
            traceback.print_exc()
            rows[name] = {"line": f"FAILED: {error!r}"[:300], "failed": True}
            deadline = deadline if gpu_is_usable() else 0
        print(f"{name}: {rows[name]['line']}")
        partial_path = path.with_suffix(".part")  # the stage may be killed at any time
        partial_path.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1) + "\n")
        partial_path.replace(path)
    failed = sum(bool(row.get("failed")) for row in rows.values())
    print(f"{len(rows) - failed} rows done, {failed} failed, {skipped} left for another run")
    return not failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--part", default="0/1")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if not options.rehearse and not native.describe()["cuda kernels"].startswith("on"):
        sys.exit(f"the CUDA kernels are {native.describe()['cuda kernels']}")
    torch.backends.cudnn.benchmark = options.stage != "training"
    part = "-" + options.part.split("/")[0] if options.stage == "compile" else ""
    machine = describe_machine("cpu" if options.rehearse else "cuda")
    path = options.out / f"{options.stage}{part}.json"
    # The margin is for the imports above and for the last task.
    return int(not run(STAGES[options.stage](options), path, machine, 0.9 * options.seconds - 8))


if __name__ == "__main__":
    sys.exit(main())
