"""Builds, checks and times the CUDA kernels on a GPU, offline, within nine minutes.

    python bench/gpu.py [STAGE...] [--archive FILE] [--minutes 9]

Each stage runs in processes of its own and within its share of the time; one that fails does not
stop the rest. This file needs only the standard library, because it runs before the build.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

#: Each stage's share of the time. What a stage leaves unused goes to the later ones.
SHARES = {
    "build": 70,
    "compiled": 160,
    "benchmarks": 60,
    "contract": 100,
    "sanitizer": 70,
    "training": 20,
    "commands": 35,
    "tiles": 25,
}
#: These have more rows than time, so running out of it is no failure. The other stages have to
#: finish, and may take up to two thirds of the time that is left.
TIMING = ("compiled", "benchmarks", "tiles")
#: The tests that have cases for a GPU, which carry the mark `gpu`.
TESTS = [
    *(f"python_tests/{folder}" for folder in ("cuda", "nn", "ops", "selection")),
    "python_tests/inference/test_replay.py",
    "python_tests/test_native.py",
]
_SECONDS_BETWEEN_ARCHIVES, _SECONDS_TO_STOP = 10, 4
# The tool may be missing, and in some sandboxes it cannot attach to a GPU.
_NO_SANITIZER = re.compile("Device not supported|No such file or directory: .*compute-sanitizer")


@dataclass
class Command:
    arguments: list[str]
    environment: dict[str, str] = field(default_factory=dict)


def _test_commands(stage: str, workers: int, rehearse: bool) -> list[Command]:
    # With -v, a log that is cut short still names each failure.
    pytest = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
    environment = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    every_kernel = "python_tests/cuda/test_every_kernel.py::test_runs"
    if rehearse:
        return [Command([*pytest, every_kernel, "-k", "emulator and cap_concat"], environment)]
    pytest += ["-m", "gpu"]
    if stage == "contract":
        split = ["-n", str(workers), "--dist", "worksteal"]
        # The huge tensors take turns in one process, or together they would not fit.
        return [
            Command([*pytest, *TESTS, "-k", "not 2_to_the_31", *split], environment),
            Command([*pytest, "python_tests/cuda/test_device.py", "-k", "2_to_the_31"]),
        ]
    tool = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    options = ["--error-exitcode", "1", "--kernel-name", "kns=mbaops"]
    # Without its cache, torch gives each tensor an allocation whose ends memcheck can guard.
    exact = environment | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    checks = [
        (["memcheck", "--report-api-errors", "no"], exact),
        (["racecheck"], environment),
        (["synccheck"], environment),
    ]
    return [
        Command([tool, "--tool", *check, *options, *pytest, every_kernel, "-k", part], variables)
        for check, variables in checks
        for part in map(" and ".join, product(("float32", "bfloat16"), ("nchw", "nhwc")))
    ]


def commands(stage: str, out: Path, seconds: float, rehearse: bool, only: str) -> list[Command]:
    """A stage's commands, which run side by side."""
    python = [sys.executable, "-m"]
    workers = 1 if rehearse else max(1, len(os.sched_getaffinity(0)) * 3 // 4)
    if stage == "build":
        offline = ["--no-build-isolation", "--no-index", "--no-deps", *["--dry-run"] * rehearse]
        settings = "cmake.define.MBAOPS_CUDA=ON", f"build-dir={out / 'build'}"
        flags = [f"--config-settings={setting}" for setting in settings]
        return [Command([*python, "pip", "install", *offline, *flags, "-e", "."])]
    if stage in ("contract", "sanitizer"):
        return _test_commands(stage, workers, rehearse)
    measure = [*python, "bench.gpu_stages", stage, str(out), f"--seconds={seconds:.0f}"]
    measure += [f"--only={only}", *["--rehearse"] * rehearse]
    environment = {
        "HF_HUB_OFFLINE": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(out / "inductor"),
        "MBAOPS_TUNING_DIR": str(out / "verdicts"),
    }
    if stage == "tiles":
        # Stock PyTorch must not take the place of the kernel whose tiles are timed.
        environment |= {"MBAOPS_AUTOTUNE": "0", "MBAOPS_TUNING_DIR": str(out / "tile-checks")}
    if stage not in ("compiled", "benchmarks"):
        return [Command(measure, environment)]
    # Compiling takes far longer than timing, so many processes share the rows.
    environment |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    return [Command(measure, environment)] * (workers if stage == "compiled" else min(workers, 3))


def _send(processes: list[subprocess.Popen[bytes]], number: int) -> None:
    for process in processes:
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    """Interrupts the processes, so that pytest prints its failures, and then kills them."""
    for number in (signal.SIGINT, signal.SIGKILL):
        deadline = time.monotonic() + _SECONDS_TO_STOP
        _send(processes, number)
        _send(processes, signal.SIGCONT)
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))


def _wait(
    processes: list[subprocess.Popen[bytes]], seconds: float, save: Callable[[], None]
) -> None:
    deadline, next_save, running = time.monotonic() + seconds, 0.0, processes
    while running and (now := time.monotonic()) < deadline:
        if now > next_save:
            save()
            next_save = now + _SECONDS_BETWEEN_ARCHIVES
        time.sleep(0.1)
        codes = [process.poll() for process in running]
        if any(code is not None and code < 0 for code in codes):
            _send(running, signal.SIGCONT)  # one may have died while it had paused the others
        running = [process for process, code in zip(running, codes, strict=True) if code is None]


def run_stage(todo: list[Command], log: Path, seconds: float, save: Callable[[], None]) -> str:
    """Runs commands side by side, and returns "passed", "failed" or "out of time"."""
    processes = []
    with log.open("w") as output:
        try:
            for command in todo:
                print("$", *command.arguments, file=output, flush=True)
                process = subprocess.Popen(
                    command.arguments,
                    cwd=ROOT,
                    env=os.environ | command.environment | {"PYTHONUNBUFFERED": "1"},
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
                processes.append(process)
            _wait(processes, seconds, save)
            codes = [process.poll() for process in processes]
        except OSError as error:
            print(error, file=output, flush=True)
            codes = [1]
        finally:
            _stop(processes)
    return "failed" if any(codes) else "out of time" if None in codes else "passed"


def pack(out: Path, archive: Path) -> None:
    """Replaces the archive with one of the logs and results so far."""
    archive.parent.mkdir(parents=True, exist_ok=True)
    draft = archive.with_name(f"{archive.name}.part")
    with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as packed:
        for pattern in ("*.log", "*.json", "verdicts/[!.]*.json"):
            for path in sorted(out.glob(pattern)):
                packed.write(path, path.relative_to(out))
    draft.replace(archive)


def _run_stages(stages: list[str], out: Path, archive: Path, options: argparse.Namespace) -> bool:
    summary_path = out / "stages.json"
    summary = json.loads(summary_path.read_text()) if summary_path.exists() else {}
    deadline, failed = time.monotonic() + 60 * options.minutes - 5, False
    for index, stage in enumerate(stages):
        start, log = time.monotonic(), out / f"{stage}.log"
        share = SHARES[stage] / sum(SHARES[later] for later in stages[index:])
        seconds = (deadline - start) * (share if stage in TIMING else max(share, 2 / 3))
        summary[stage] = {"status": "stopped"}
        summary_path.write_text(json.dumps(summary, indent=1) + "\n")
        shutil.rmtree(out / "turns", ignore_errors=True)
        todo = commands(stage, out, seconds, options.rehearse, options.only)
        status = run_stage(todo, log, seconds, lambda: pack(out, archive))
        lines = log.read_text(errors="replace").splitlines()
        if stage == "sanitizer" and any(map(_NO_SANITIZER.search, lines)):
            status = "unavailable"
        summary[stage] = {"status": status, "seconds": round(time.monotonic() - start, 1)}
        summary_path.write_text(json.dumps(summary, indent=1) + "\n")
        if stage in ("build", "contract", "sanitizer"):
            lines = lines[-3 if status == "passed" else -15 :]
        print(f"{stage}: {status} after {summary[stage]['seconds']} s ({log})")
        print(*(f"    {line[:200]}" for line in lines), sep="\n", flush=True)
        failed |= status == "failed" or (status == "out of time" and stage not in TIMING)
    return not failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(SHARES)}")
    add("--out", type=Path, default=ROOT / "build" / "gpu", help="the folder to work in")
    add("--archive", type=Path, help="for the results (default: mbaops-gpu.zip in that folder)")
    add("--minutes", type=float, default=9, help="for all the stages named")
    add("--only", default="", metavar="REGEX", help="times only the rows whose names match")
    add("--rehearse", action="store_true", help="a tiny run on the CPU")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(SHARES):
        parser.error(f"there is no stage {', '.join(unknown)}; the stages are {', '.join(SHARES)}")

    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    archive = options.archive or out / "mbaops-gpu.zip"
    stages = [stage for stage in SHARES if stage in (options.stages or SHARES)]
    # A background job starts with SIGINT ignored, and its stages would inherit that.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        return int(not _run_stages(stages, out, archive, options))
    finally:
        pack(out, archive)
        print(f"The results are in {archive}. To read them: python bench/report.py {archive}")


if __name__ == "__main__":
    sys.exit(main())
