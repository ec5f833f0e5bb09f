"""A card that mbaops has never seen: in the emulator, with planted wrong and slow kernels."""

import copy
import json
import time

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import mbaops
from mbaops import native, ops
from mbaops.ops.resize_concat import resize_concat
from mbaops.selection import explain, first_use, force, stopwatch
from mbaops.selection.choice import choices
from mbaops.selection.hardware import Hardware
from mbaops.selection.problem import Problem
from python_tests.backends import on_trial
from python_tests.emulator.library import emulated
from python_tests.ops.contract import RawCalls
from python_tests.selection.process import start_afresh

pytestmark = pytest.mark.filterwarnings("error:mbaops")
EMULATOR = "emulator_forward"


@pytest.fixture
def plant(monkeypatch):
    """Passes a candidate's results through a function, which also gets the first argument."""

    def replace(op, name, change):
        candidate = choices[op].candidates[name]

        def run(*arguments):
            return change(candidate.run(*arguments), arguments[0])

        monkeypatch.setitem(choices[op].candidates, name, candidate._replace(run=run))
        if name == "stock":
            monkeypatch.setattr(choices[op], "stock", run)

    return replace


@pytest.fixture
def races(monkeypatch):
    """The times of every race."""
    found, race = [], stopwatch.race
    monkeypatch.setattr(stopwatch, "race", lambda *a: found.append(race(*a)) or found[-1])
    return found


def slowly(result, _):
    time.sleep(0.05)
    return result


def depthwise(size=(9, 11), function=ops.depthwise_conv2d, train=False):
    """Holds a call to stock's result, and gives the candidates that ran."""
    x, weight = torch.randn(1, 4, *size), torch.randn(4, 1, 3, 3, requires_grad=train)
    with explain() as decisions:
        out = function(x, weight, None, 1, 2, 2)
    expected = F.conv2d(x, weight, None, 1, 2, 2, 4)
    torch.testing.assert_close(out, expected)
    if train:
        grads = [torch.autograd.grad(y, weight, expected) for y in (out, expected)]
        torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-3)
    return [d.candidate for d in decisions if d.op.startswith("depthwise")]


def one_wrong_value(out, _):
    out[-1, -1, -1, -1] += 1
    return out


def raising(*_):
    raise RuntimeError("mbaops: CUDA error: too many resources requested for launch")


def test_a_card_with_no_code_runs_the_reference_with_one_warning(monkeypatch):
    with emulated(architecture=70) as counters:
        with pytest.warns(UserWarning, match="runs stock PyTorch on this GPU") as caught:
            assert depthwise(train=True) == ["stock", "stock"]
            mbaops.nn.OMRB(4)(torch.randn(2, 4, 5, 5)).sum().backward()
        assert len(caught) == 1 and counters.launches == 0

        monkeypatch.setitem(native.backends, "cuda", native.backends["cpu"])
        monkeypatch.setattr(native, "off_reasons", {})
        monkeypatch.setattr(native._C, "driver_version", lambda: 13000)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "V100")
        assert native.describe()["cuda kernels"].startswith("off (V100: its kernels, built for")
        with emulated(architecture=80):
            assert native.describe()["cuda kernels"] == "on (V100, sm_80)"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (one_wrong_value, "output 0 is off by"),
        (lambda out, _: out * torch.nan, "off by nan"),
        (lambda out, _: out[:, :1], "wrong shape"),
        (raising, "too many resources"),
    ],
)
def test_a_wrong_kernel_is_never_used(plant, fault, message):
    calls = []
    plant("depthwise", "tiled", lambda out, x: calls.append(x.shape) or fault(out, x))
    with on_trial(EMULATOR, timed=False):
        for _ in range(2):  # the second process knows from the file
            with pytest.warns(UserWarning, match=f"'tiled' of depthwise .*{message}") as caught:
                assert depthwise() != ["tiled"]
                with force(depthwise="tiled"):
                    assert depthwise((40, 50)) != ["tiled"]
            assert len(caught) == 1 and len(calls) == 1
            start_afresh()
    with emulated(on_trial=True, architecture=80), pytest.warns(UserWarning):
        depthwise()
    assert len(calls) == 2  # another kind of card makes its own check


def test_a_wrong_backward_kernel_is_never_used(plant):
    plant("depthwise_backward", "tiled", lambda grads, _: (grads[0], 1.1 * grads[1], grads[2]))
    with on_trial(EMULATOR, timed=False), pytest.warns(UserWarning, match="depthwise_backward"):
        forward, backward = depthwise(train=True)
    assert forward == "tiled" != backward


def test_a_wrong_gradient_of_a_differentiable_kernel_is_found(plant):
    plant("upsample_cross_entropy", "kernel", lambda loss, _: 2 * loss - loss.detach())
    logits, target = torch.randn(1, 3, 4, 4, requires_grad=True), torch.randint(3, (1, 16, 16))
    with on_trial(EMULATOR), pytest.warns(UserWarning, match="gradient 0 is off"):
        loss = ops.upsample_cross_entropy(logits, target)
    expected = mbaops.reference.upsample_cross_entropy(logits, target)
    torch.testing.assert_close(*(torch.autograd.grad(y, logits) for y in (loss, expected)))


def test_a_kernel_that_is_wrong_only_on_large_maps_is_found_as_it_is_timed(plant):
    plant("depthwise", "tiled", on_large_maps(lambda out, _: 2 * out))
    with on_trial(EMULATOR), pytest.warns(UserWarning, match="'tiled' of depthwise"):
        assert depthwise((40, 40)) != ["tiled"] != depthwise()


@pytest.mark.parametrize("fast", ["stock", "tiled"])
def test_the_faster_one_runs_here_and_in_later_processes(plant, races, fast):
    for name in {"stock", "tiled", "plain"} - {fast}:
        plant("depthwise", name, slowly)
    with on_trial(EMULATOR):
        assert depthwise() == depthwise((10, 12)) == [fast]
        start_afresh()
        assert depthwise() == [fast]
    assert len(races) == 1


def test_images_of_many_sizes_are_few_classes_and_are_timed_on_few_values():
    def problem(*shape):
        return Problem(Hardware("cuda", 90), torch.float16, shape, True, False, (256, 1, 3, 3))

    photos = [problem(1, 256, h // 4, w // 4) for h in range(260, 501) for w in (334, 375, 500)]
    assert len({p.shape_class() for p in photos}) == 1
    sizes = [problem(n, 256, h, 2 * h) for n in (1, 3, 64) for h in range(1, 2100, 7)]
    assert len({p.shape_class() for p in sizes}) == 4
    assert max(p.for_timing().values for p in sizes) <= 2**24


@pytest.mark.parametrize("mode", ["deterministic", "cudnn", "switched off", "compiled"])
def test_modes_in_which_kernels_are_checked_but_not_timed(plant, races, monkeypatch, request, mode):
    monkeypatch.setenv("MBAOPS_AUTOTUNE", "0" if mode == "switched off" else "")
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(mode == "deterministic")
    function = ops.depthwise_conv2d
    if mode == "compiled":
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, dynamic=True, backend="eager")
    plant("depthwise", "tiled", one_wrong_value)
    with on_trial(EMULATOR, timed=mode != "cudnn"), pytest.warns(UserWarning, match="'tiled'"):
        assert depthwise(function=function) == ["plain"]
    assert not races


def test_deterministic_mode_ignores_earlier_timings(plant):
    for name in ("tiled", "plain"):
        plant("depthwise", name, slowly)
    with on_trial(EMULATOR):
        assert depthwise() == ["stock"]
    with on_trial(EMULATOR, timed=False):
        assert depthwise() == ["tiled"]


def test_compiled_code_takes_an_earlier_timing(plant):
    plant("depthwise", "tiled", slowly)
    torch.compiler.reset()
    compiled = torch.compile(ops.depthwise_conv2d, fullgraph=True, dynamic=True, backend="eager")
    with on_trial(EMULATOR):
        assert depthwise() == depthwise(function=compiled) != ["tiled"]


def test_nothing_is_tried_during_a_capture(plant, races, monkeypatch):
    for name in ("stock", "plain"):
        plant("depthwise", name, slowly)

    def captured():
        with monkeypatch.context() as patch:
            patch.setattr(first_use, "limits", lambda *_: (False, True, False))
            return depthwise()

    with emulated(on_trial=True) as counters:
        assert captured() == ["stock"] and not (counters.launches or races)
        assert depthwise() == captured() == ["tiled"] and len(races) == 1


def on_large_maps(function):
    return lambda out, x: function(out, x) if x.shape[2] > 30 else out


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("plain", torch.OutOfMemoryError()),
        ("tiled", RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")),
        ("stock", RuntimeError("unable to find an engine to execute this computation")),
    ],
)
def test_a_timing_that_cannot_be_made_keeps_the_default(plant, folder, name, error):
    errors = [error]

    def fail_once(out, _):
        if errors:
            raise errors.pop()
        return out

    plant("depthwise", name, on_large_maps(fail_once))
    with on_trial(EMULATOR):
        assert depthwise((40, 40)) == ["tiled"] and not errors
        depthwise((40, 40), train=True)
    verdicts = json.loads(next(folder.iterdir()).read_text())
    assert set(verdicts["checks"].values()) == {"passed"}
    assert len(verdicts["depthwise"]) == 1  # that of training, so a later process tries again


def test_a_kernel_that_faults_as_it_is_timed_is_not_run_by_later_processes(plant, monkeypatch):
    def fault(*_):
        monkeypatch.setattr(stopwatch, "wait_for", raising)
        raising()

    wait_for = stopwatch.wait_for
    plant("depthwise", "tiled", on_large_maps(fault))
    with on_trial(EMULATOR):
        with pytest.raises(RuntimeError, match="CUDA error"):
            depthwise((40, 40))
        start_afresh()
        monkeypatch.setattr(stopwatch, "wait_for", wait_for)
        with pytest.warns(UserWarning, match="'tiled' of depthwise") as caught:
            assert depthwise((40, 40)) != ["tiled"]
        assert len(caught) == 1


def test_stocks_own_rounding_fails_no_kernel(monkeypatch, races):
    """On a GPU, stock adds up the gradient of a resized grid in the grid's own type."""
    choice = choices["resize_concat"]
    stock = choice.stock

    def rounding_badly(grids, size):
        out = stock(grids, size)
        if out.dtype == torch.bfloat16:
            out.register_hook(lambda grad: 0.8 * grad)
        return out

    monkeypatch.setattr(choice, "stock", rounding_badly)
    grid = torch.randn(1, 8, 2, 2, dtype=torch.bfloat16, requires_grad=True)
    with on_trial(EMULATOR):
        resize_concat([grid], (9, 9))
    assert "kernel" in races[0]


def test_a_folder_that_cannot_be_written_costs_one_trial_for_each_process(folder, races):
    folder.write_text("a file is in the way")
    with on_trial(EMULATOR):
        assert depthwise() == depthwise((10, 12)) and len(races) == 1


def test_a_thread_that_outlives_the_main_one_can_meet_a_kernel(monkeypatch, races):
    """Once the main thread has ended, Python's executors refuse all work."""
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    with on_trial(EMULATOR):
        depthwise()
    assert races


def test_a_first_training_step_is_like_the_second(races):
    """Trials change no random number, statistic or gradient, and the caller's modes miss them."""
    model = torch.nn.Sequential(mbaops.nn.ESP(10), mbaops.nn.OMRB(10), mbaops.nn.DBASPP(10))
    x = torch.randn(2, 10, 6, 7, requires_grad=True)

    def step(model):
        torch.manual_seed(1)
        with RawCalls() as recorder, torch.autocast("cpu"):
            out = checkpoint(model, x, use_reentrant=False)
        grads = torch.autograd.grad(out.sum(), [x, *model.parameters()])
        return out, grads, model.state_dict(), torch.rand(3), len(recorder.calls)

    with on_trial(EMULATOR):
        first, timed = step(copy.deepcopy(model)), len(races)
        torch.testing.assert_close(step(model), first, rtol=0, atol=0)
    assert len(races) == timed > 0
