"""The processes of a run: those of torchrun or SLURM, or further copies of this program.

Lightning can start such copies too. But a signal kills them while they import, and it answers the
exit of one by killing the others, checkpoint or not.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
)

from mbaops.errors import InputError, print_message
from mbaops.training.config import TrainConfig
from mbaops.training.stopping import StopSignals

# In a copy, this variable holds the pipe on which it reports that it is ready to train.
_READY_PIPE = "MBAOPS_READY_PIPE"
_PATIENCE_SECONDS = 10
# The copies go on through the user's script, so they also take part in its later runs.
_copies: list[subprocess.Popen[bytes]] = []


def job_shape(config: TrainConfig) -> tuple[int, int, ClusterEnvironment | None]:
    """Processes on each node, nodes, and the cluster if Lightning would not find the right one."""
    environment = os.environ
    if "LOCAL_WORLD_SIZE" in environment:
        devices = int(environment["LOCAL_WORLD_SIZE"])
        nodes = int(environment["WORLD_SIZE"]) // devices
        _require_shape(config, devices, nodes, "torchrun")
        return devices, nodes, None
    own_shape = config.devices or 1, config.nodes or 1
    if not SLURMEnvironment.detect():
        return *own_shape, None

    tasks, nodes = int(environment["SLURM_NTASKS"]), int(environment.get("SLURM_NNODES", 1))
    # A batch script sees its job's tasks, but only srun starts them.
    lacks_srun = environment.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in environment
    if lacks_srun and tasks > 1 and not config.devices:
        raise InputError(
            f"this job has {tasks} tasks: put srun before the command, or give --devices"
        )
    if lacks_srun or tasks == 1:
        if own_shape[1] > 1 and "NODE_RANK" not in environment:
            raise InputError("several nodes need srun, with one task for each device")
        return *own_shape, LightningEnvironment()
    if tasks % nodes or "," in environment.get("SLURM_STEP_TASKS_PER_NODE", ""):
        raise InputError("every node must have as many tasks; give srun --ntasks-per-node")
    _require_shape(config, tasks // nodes, nodes, "srun")
    # Lightning insists on this variable, which `srun -n` does not set.
    environment["SLURM_NTASKS_PER_NODE"] = str(tasks // nodes)
    return tasks // nodes, nodes, SLURMEnvironment(auto_requeue=False)


@contextmanager
def all_processes(trainer: Trainer, stop: StopSignals) -> Iterator[None]:
    """Starts the other processes, unless a launcher has. No signal leaves one of them waiting.

    `stop` must be held on entry, and be held again once the processes have met.
    """
    cluster: Any = getattr(trainer.strategy, "cluster_environment", None)
    if trainer.world_size == 1:
        yield
    elif _READY_PIPE in os.environ:
        with _as_copy(stop):
            yield
    elif cluster.creates_processes_externally:
        # The launcher signals them all, and those that are still starting just end.
        stop.leave_to_system()
        try:
            yield
        except RuntimeError:
            stop.raise_if_received()
            raise
    else:
        with _with_copies(trainer.num_devices, cluster, stop):
            yield


def _require_shape(config: TrainConfig, devices: int, nodes: int, launcher: str) -> None:
    if (config.devices or devices, config.nodes or nodes) != (devices, nodes):
        raise InputError(
            f"{launcher} started {devices} process(es) on each of {nodes} node(s), but the run "
            f"asks for {config.devices or devices} on {config.nodes or nodes}. Start one process "
            f"for each device, or pass --devices {devices} --nodes {nodes}"
        )


@contextmanager
def _as_copy(stop: StopSignals) -> Iterator[None]:
    stop.hold(block=True)
    parent = os.getppid()
    if not dist.is_initialized():
        with os.fdopen(int(os.environ[_READY_PIPE]), "wb") as pipe:
            pipe.write(b".")
    with _watching(lambda: None if os.getppid() == parent else "the first process has ended"):
        yield


@contextmanager
def _with_copies(count: int, cluster: ClusterEnvironment, stop: StopSignals) -> Iterator[None]:
    if _copies and (len(_copies) != count - 1 or any(c.poll() is not None for c in _copies)):
        raise InputError(
            "the processes of an earlier run cannot serve this one; start a new script"
        )
    address = {"MASTER_ADDR": cluster.main_address, "MASTER_PORT": str(cluster.main_port)}
    os.environ.update(address, LOCAL_RANK="0")
    try:
        if not _copies:
            _start_copies(count, stop)
        stop.followers = _copies
        stop.hold(block=True)
        with _watching(_failed_copy):
            yield
    except BaseException as error:
        # The failure of a copy reaches this process as a broken connection.
        _wait_for_copies(1 if isinstance(error, RuntimeError) else 0)
        failure = _failed_copy()
        for copy in _copies:
            copy.kill()
            copy.wait()
        if failure and isinstance(error, RuntimeError):
            raise InputError(f"training stopped: {failure}") from error
        raise
    if stop.received:
        _wait_for_copies(_PATIENCE_SECONDS)


def _start_copies(count: int, stop: StopSignals) -> None:
    """Returns once each has read the data. Until then a signal stops this process at once."""
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as pipe:
        stop.hold(block=True)
        spec = sys.modules["__main__"].__spec__
        command = [sys.executable, *(["-m", spec.name] if spec else sys.argv[:1]), *sys.argv[1:]]
        with os.fdopen(writing, "wb"):
            for rank in range(1, count):
                environment = os.environ | {"LOCAL_RANK": str(rank), _READY_PIPE: str(writing)}
                _copies.append(subprocess.Popen(command, env=environment, pass_fds=[writing]))
        stop.release()
        if len(pipe.read(count - 1)) < count - 1:
            raise InputError("another process of the run ended before training began")


def _failed_copy() -> str | None:
    failed = (
        f"process {copy.pid} ended with code {copy.poll()}" for copy in _copies if copy.poll()
    )
    return next(failed, None)


def _wait_for_copies(seconds: float) -> None:
    with suppress(subprocess.TimeoutExpired):
        for copy in _copies:
            copy.wait(seconds)


@contextmanager
def _watching(failure: Callable[[], str | None]) -> Iterator[None]:
    """Ends this process some time after a failure, since NCCL would wait for half an hour."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(1):
            if (cause := failure()) and not done.wait(_PATIENCE_SECONDS):
                print_message("error", f"training stopped: {cause}")
                os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
