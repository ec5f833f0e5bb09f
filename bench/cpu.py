"""Measures the published CPU results: python bench/cpu.py [--minutes 30]

It runs the widest instruction set and AVX2, the most valuable rows first, and saves each row as it
comes. Running it again continues; delete its folder to start anew. Each instruction set has a
process. They export and compile side by side, and each pauses the other while it times.
"""

import argparse
import json
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cpu_export import EXPORTS, measure_export
from gpu_turns import Turns

from mbaops import native
from mbaops.atomic import write_file
from mbaops.benchmarks.case import Case, all_cases
from mbaops.benchmarks.contenders import Setting, peer_steps
from mbaops.benchmarks.harness import Result, measure
from mbaops.benchmarks.suite import describe_machine
from mbaops.cli.allocator import keep_freed_memory

ROOT = Path(__file__).parents[1]
HELD_TO_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # OpenVINO obeys this too
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
#: The rows that carry the project's targets, as patterns for "name mode".
HEADLINES = (
    "depthwise/2x2048x33x33|depthwise/2x256x64x128-k3-s1-r1 |carafe/2x|loss/4x|omrb/2x|mba_aspp/"
    "|espnet.*(360x480|512x1024)|patch/smp_mobilenet_v2|patch/smp_.*(mobilenet|efficientnet)|onnx/"
)
#: Compiling one of these takes up to minutes, so each is first timed beside the other peers.
SLOW_TO_COMPILE = "esp|patch/|deeplab|mba_aspp/|aspp/|dbaspp/|mpfa/"


class Job(NamedTuple):
    name: str
    mode: str
    compiles: bool

    @property
    def row(self) -> str:
        return f"{self.name} {self.mode}"


def plan(cases: list[Case], is_widest: bool) -> list[Job]:
    """A row may come twice: without `torch.compile` among its peers, and later with it."""
    jobs = [Job(case.name, mode, True) for case in cases for mode in case.targets]
    slow = [job for job in jobs if re.match(SLOW_TO_COMPILE, job.name)]
    slow.sort(key=lambda job: job.mode)  # inference first
    first = [job._replace(compiles=False) for job in slow] + [j for j in jobs if j not in slow]
    # Both sides of these rows are ONNX Runtime, which cannot be held to an instruction set.
    first += [Job(name, "forward", False) for name in EXPORTS if is_widest]
    headlines = [job for job in first if re.match(HEADLINES, job.row)]
    inference = [job for job in slow if re.match(HEADLINES, job.row) and job.mode == "forward"]
    # From opposite ends, each process finds half of the ONNX files made by the other.
    ordered = [*(headlines if is_widest else reversed(headlines)), *inference, *first, *slow]
    return list(dict.fromkeys(ordered))


def is_done(job: Job, rows: dict[str, Any]) -> bool:
    peers = rows[job.row]["peers"] if job.row in rows else None
    return peers is not None and (not job.compiles or any("compiled" in name for name in peers))


def measure_job(job: Job, cases: list[Case], cache: Path, alone: Callable[[], Any]) -> Result:
    torch.manual_seed(0)
    if job.name in EXPORTS:
        return measure_export(job.name, cache, alone)
    (case,) = (case for case in cases if case.name == job.name)
    workload, setting = case.build(), Setting(job.mode == "train")
    peers = peer_steps(workload, setting, False, job.compiles, cache)
    result = measure(job.name, workload, setting, alone=alone, peers=peers)
    result.target = case.targets[job.mode]
    return result


def work(options: argparse.Namespace, turns: Turns) -> int:
    """Measures this process's instruction set. Returns how many rows failed."""
    isa, cases, failures = native.instruction_set, all_cases(), 0
    jobs = plan(cases, isa == native.instruction_sets()[0])
    progress = options.folder / f"cpu-{isa}.json"
    saved = json.loads(progress.read_text())["results"] if progress.exists() else []
    rows = {f"{row['name']} {row['mode']}": row for row in saved}
    chosen = [job for job in jobs if re.search(options.only, job.row)]
    chosen = [job for job in chosen if not (options.skip and re.search(options.skip, job.row))]
    stale = {job.row for job in chosen if options.again}
    order = [f"{case.name} {mode}" for case in cases for mode in case.targets]
    order += [job.row for job in jobs if job.name in EXPORTS]
    for job in chosen:
        if job.row not in stale and is_done(job, rows):
            continue
        stale.discard(job.row)
        try:
            result = measure_job(job, cases, options.folder / "onnx", turns.alone)
        except Exception:  # One row must not cost the others.
            print(f"{isa} {job.row} failed:\n{traceback.format_exc(-3)}", flush=True)
            failures += 1
            continue
        rows[job.row] = asdict(result)
        record = {
            "machine": describe_machine("cpu"),
            "pending": [row for row in order if row not in rows],
            "results": [rows[row] for row in order if row in rows],
        }
        for path in (progress, options.out / progress.name):
            write_file(path, json.dumps(record, indent=1) + "\n")
        print(
            f"{time.strftime('%X')} {isa:<7}{job.row:<46}{min(result.ours.values()):8.4g} ms "
            f"{result.ratio:6.2f}x {result.fastest_peer} (target {result.target:g}x)"
            + ("" if job.compiles else ", without torch.compile"),
            flush=True,
        )
    return failures


def start(isa: str, folder: Path, turns: str) -> subprocess.Popen[bytes]:
    environment = {"MBAOPS_ISA": isa, "TORCHINDUCTOR_CACHE_DIR": str(folder.resolve() / isa)}
    if isa != native.instruction_sets()[0]:
        environment |= HELD_TO_AVX2
    command = [sys.executable, __file__, *sys.argv[1:], f"--turns={turns}"]
    return subprocess.Popen(command, env=os.environ | environment, start_new_session=True)


def send(workers: list[subprocess.Popen[bytes]], number: int) -> None:
    for worker in workers:
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, number)


def supervise(options: argparse.Namespace) -> int:
    usable, deadline = native.instruction_sets(), time.monotonic() + 60 * options.minutes
    names = options.isa or [isa for isa in usable if isa in (usable[0], "avx2")]
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as turns:
        workers = [start(isa, options.folder, turns) for isa in names]
        try:
            while time.monotonic() < deadline and None in (codes := [w.poll() for w in workers]):
                if any(codes):  # One that crashed while it timed has left the other paused.
                    send(workers, signal.SIGCONT)
                time.sleep(1)
        finally:
            codes = [worker.poll() for worker in workers]
            send(workers, signal.SIGKILL)
    for isa, code in zip(names, codes, strict=True):
        print(isa, "ran out of time" if code is None else f"failed ({code})" if code else "is done")
    return int(any(codes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--minutes", type=float, default=float("inf"), help="stop after this long")
    add("--only", default="", metavar="REGEX", help='only the rows whose "name mode" has this')
    add("--skip", metavar="REGEX", help="leave out these rows")
    add("--again", action="store_true", help="measure the chosen rows even if they are saved")
    add("--isa", nargs=1, choices={native.instruction_sets()[0], "avx2"}, help="only this one")
    add("--folder", type=Path, default=ROOT / "build" / "bench", help="for progress and caches")
    add("--out", type=Path, default=ROOT / "bench" / "results", help="folder of the results")
    add("--turns", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.turns:
        sys.exit(supervise(options))
    keep_freed_memory()
    logging.disable(logging.WARNING)  # The quantiser's advice would bury the rows.
    with Turns(options.turns) as turns:
        sys.exit(work(options, turns) > 0)
