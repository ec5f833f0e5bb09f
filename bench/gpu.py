"""Builds, checks and times the CUDA kernels on a GPU, offline, within nine minutes.

    python bench/gpu.py [STAGE...] [--out DIR] [--minutes 9]

Each stage runs in processes of its own and within its share of the time; one that fails does not
stop the rest. This file needs only the standard library, because it runs before the build.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

#: Each stage's share of the time. What a stage leaves unused goes to the later ones.
SHARES = {
    "build": 100,
    "contract": 110,
    "sanitizer": 60,
    "training": 35,
    "tiles": 35,
    "benchmarks": 70,
    "compile": 60,
    "compiled": 60,
}
#: These print a table. They have more rows than time, so running out of it is no failure.
TIMING = ("tiles", "benchmarks", "compile", "compiled")
#: The tests of python_tests/cuda that run on a GPU too. Their neighbours would build the emulator.
ON_ANY_CUDA_BACKEND = (
    "test_modules.py::test_training_and_frozen_inference_match_the_reference",
    "test_norms.py",
    "test_tensor_cores.py::test_fused_mrb",
    "test_tensor_cores.py::test_pyramid_tiles",
    "test_tensor_cores.py::test_pyramid_uses_tf32_only_when_allowed",
    "test_tiles.py::test_many_tiles",
)


@dataclass
class Command:
    arguments: list[str]
    environment: dict[str, str] = field(default_factory=dict)


def commands(stage: str, out: Path, seconds: float, rehearse: bool) -> list[Command]:
    """A stage's commands, which run side by side."""
    python = [sys.executable, "-m"]
    pytest = [*python, "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    workers = 1 if rehearse else max(1, len(os.sched_getaffinity(0)) * 3 // 4)
    if stage == "build":
        offline = ["--no-build-isolation", "--no-index", "--no-deps", *["--dry-run"] * rehearse]
        cuda = "--config-settings=cmake.define.MBAOPS_CUDA=ON"
        return [Command([*python, "pip", "install", *offline, cuda, "-e", "."])]
    if stage == "contract":
        tests = ["python_tests/ops", "python_tests/nn", "python_tests/cuda/test_device.py"]
        shared = [f"python_tests/cuda/{test}" for test in ON_ANY_CUDA_BACKEND]
        chosen = "test_side_stream and cap" if rehearse else "(gpu or cuda) and not emulator"
        split = ["-n", "0" if rehearse else str(workers)]
        environment = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        # The huge tensors take turns in one process, or together they would not fit.
        huge = "argmax and emulator" if rehearse else "gpu"
        return [
            Command(
                [*pytest, *tests, *shared, "-k", f"{chosen} and not 2_to_the_31", *split],
                environment,
            ),
            Command([*pytest, tests[-1], "-k", f"{huge} and 2_to_the_31"]),
        ]
    if stage == "sanitizer":
        backend = "emulator_forward and argmax" if rehearse else "gpu"
        tests = [*pytest, "python_tests/ops/test_contract.py", "-k"]
        tests.append(f"{backend} and test_values_and_gradients and bfloat16")
        if rehearse:
            return [Command(tests)]
        tool = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        options = ["--error-exitcode", "1", "--kernel-name", "kns=mbaops"]
        exact_allocations = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "4"}
        return [
            Command([tool, "--tool", check, *options, *tests], exact_allocations)
            for check in ("memcheck", "racecheck", "synccheck")
        ]
    measure = [*python, "bench.gpu_stages", stage, str(out), f"--seconds={seconds:.0f}"]
    measure += ["--rehearse"] * rehearse
    environment = {"TORCHINDUCTOR_CACHE_DIR": str(out / "inductor")}
    if stage == "compiled":
        # Triton chose these while other processes used the GPU, so it must choose again.
        for choice in (out / "inductor").rglob("*.best_config"):
            choice.unlink()
    if stage != "compile":
        return [Command(measure, environment)]
    environment |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    return [Command([*measure, f"--part={i}/{workers}"], environment) for i in range(workers)]


def run_stage(todo: list[Command], log: Path, seconds: float) -> str:
    """Runs commands side by side, and returns "passed", "failed" or "out of time"."""
    deadline, status, processes = time.monotonic() + seconds, "passed", []
    with log.open("a") as output:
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
            for process in processes:
                if process.wait(max(deadline - time.monotonic(), 0)) != 0:
                    status = "failed"
        except subprocess.TimeoutExpired:
            status = "failed" if status == "failed" else "out of time"
        except OSError as error:
            print(error, file=output)
            status = "failed"
        finally:
            for process in processes:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
    return status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(SHARES)}")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu", help="for the results")
    parser.add_argument("--minutes", type=float, default=9, help="for all the stages named")
    parser.add_argument("--rehearse", action="store_true", help="a tiny run on the CPU")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(SHARES):
        parser.error(f"there is no stage {', '.join(unknown)}; the stages are {', '.join(SHARES)}")

    stages = [stage for stage in SHARES if stage in (options.stages or SHARES)]
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    summary_path = out / "stages.json"
    summary = json.loads(summary_path.read_text()) if summary_path.exists() else {}
    deadline, failed = time.monotonic() + 60 * options.minutes - 5, False
    for index, stage in enumerate(stages):
        start, log = time.monotonic(), out / f"{stage}.log"
        # Nothing else can run without the build, so it may take more than its share.
        share = 0.5 if stage == "build" else 0
        share = max(share, SHARES[stage] / sum(SHARES[later] for later in stages[index:]))
        seconds = (deadline - start) * share
        log.write_text("")
        status = run_stage(commands(stage, out, seconds, options.rehearse), log, seconds)
        summary[stage] = {"status": status, "seconds": round(time.monotonic() - start, 1)}
        summary_path.write_text(json.dumps(summary, indent=1) + "\n")
        lines = log.read_text(errors="replace").splitlines()
        if stage not in (*TIMING, "training") or stage == "compile":
            lines = lines[-3 if status == "passed" else -15 :]
        print(f"{stage}: {status} after {summary[stage]['seconds']} s ({log})")
        print(*(f"    {line[:200]}" for line in lines), sep="\n", flush=True)
        failed |= status == "failed" or (status != "passed" and stage not in TIMING)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
