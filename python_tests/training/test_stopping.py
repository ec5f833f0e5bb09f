import os
import signal
import subprocess
import sys
import time

import pytest

from mbaops.errors import InputError
from mbaops.inference.predictor import Predictor
from mbaops.training import preparation
from mbaops.training import train as training
from mbaops.training.config import TrainConfig
from mbaops.training.module import TrainingModule
from mbaops.training.run_folder import RunFolder
from mbaops.training.trainer import borrowed_settings, build_trainer
from python_tests.training.runs import logged, same_weights

SETTINGS = {"steps": 5, "log_every": 4}


def signal_in(patch, owner, name, number, call=1):
    """Sends a signal twice, as an impatient user does, during that call of a function."""
    original, calls = getattr(owner, name), []

    def interrupted(*arguments, **options):
        calls.append(name)
        for _ in range(2 * (len(calls) == call)):
            signal.raise_signal(number)
        return original(*arguments, **options)

    patch.setattr(owner, name, interrupted)
    return calls


@pytest.fixture(autouse=True)
def _ctrl_c_is_not_ignored():
    """A shell has its background jobs ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("number", "owner", "name", "call", "step"),
    [
        (signal.SIGINT, RunFolder, "write_settings", 1, 0),
        (signal.SIGTERM, TrainingModule, "configure_optimizers", 1, 0),
        (signal.SIGINT, TrainingModule, "training_step", 2, 2),
        (signal.SIGTERM, TrainingModule, "training_step", 5, 5),
        (signal.SIGINT, Predictor, "predict_pixels", 1, 5),
    ],
)
def test_a_stopped_run_resumes_as_if_unbroken(run, tmp_path, number, owner, name, call, step):
    whole, stopped = run("whole", **SETTINGS), RunFolder(tmp_path / "stopped")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit:
        calls = signal_in(patch, owner, name, number, call)
        run("stopped", **SETTINGS)
    assert (exit.value.code, len(calls)) == (128 + number, call)
    assert stopped.read_checkpoint()["progress"]["step"] == step
    training.resume(stopped.path, verbose=False)
    assert same_weights(whole / "model", stopped.model)
    assert logged(whole) == logged(stopped.path)


def test_a_stop_while_the_data_is_checked_leaves_nothing(run, tmp_path, monkeypatch):
    signal_in(monkeypatch, preparation, "open_for_training", signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        run()
    assert not (tmp_path / "run").exists()


def test_a_signal_to_a_group_of_processes_and_their_loaders(data, tmp_path):
    run = RunFolder(tmp_path / "run")
    command = [sys.executable, "-m", "mbaops", "train", "--model", "espnet", "--options", "p=1"]
    command += ["q=1", "--batch", "2", "--accelerator", "cpu", "--devices", "2", "--workers", "1"]
    command += ["--log-every", "1", "--data", data, "--out", run.path]
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE) as job:
        try:
            while job.poll() is None and not (run.path / "metrics.csv").exists():
                time.sleep(0.02)
            while job.poll() is None and not logged(run.path):
                time.sleep(0.02)
            os.killpg(job.pid, signal.SIGTERM)
            # The pipe stays open for as long as any of the processes lives.
            output = job.communicate(timeout=60)[1].decode()
        finally:
            job.kill()
    assert job.returncode == 143 and "Traceback" not in output, output
    assert run.read_checkpoint()["progress"]["step"] == int(logged(run.path)[-1]["step"])


def trainer_under_slurm(monkeypatch, variables, devices):
    job = {"SLURM_JOB_NAME": "mbaops", "SLURM_NNODES": 1, "SLURM_NODEID": 0}
    for name, value in (job | {"SLURM_PROCID": 0, "SLURM_LOCALID": 0} | variables).items():
        monkeypatch.setenv(name, str(value))
    with borrowed_settings():
        trainer = build_trainer(TrainConfig(accelerator="cpu", devices=devices, batch=6))
        cluster = trainer.strategy.cluster_environment
        cluster.validate_settings(trainer.num_devices, trainer.num_nodes)
        return trainer.world_size, cluster.creates_processes_externally


@pytest.mark.parametrize(
    ("variables", "devices", "is_launched"),
    [
        ({"SLURM_NTASKS": 2}, None, True),
        ({"SLURM_NTASKS": 2, "SLURM_NNODES": 2}, 1, True),
        ({"SLURM_NTASKS": 1}, 2, False),
        ({"SLURM_NTASKS": 2, "ENVIRONMENT": "BATCH"}, 2, False),
    ],
)
def test_slurm_gives_two_processes(monkeypatch, variables, devices, is_launched):
    assert trainer_under_slurm(monkeypatch, variables, devices) == (2, is_launched)


@pytest.mark.parametrize(
    ("variables", "devices", "cause"),
    [
        ({"SLURM_NTASKS": 2}, 3, "srun started 2"),
        ({"SLURM_NTASKS": 3, "SLURM_NNODES": 2}, None, "--ntasks-per-node"),
        ({"SLURM_NTASKS": 2, "ENVIRONMENT": "BATCH"}, None, "put srun before"),
        ({"LOCAL_WORLD_SIZE": 1, "WORLD_SIZE": 1}, 2, "torchrun started 1"),
    ],
)
def test_a_job_of_another_shape_is_refused(monkeypatch, variables, devices, cause):
    with pytest.raises(InputError, match=cause):
        trainer_under_slurm(monkeypatch, variables, devices)
