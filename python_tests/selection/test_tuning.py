import copy
import json
import os
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch import nn

import mbaops
from mbaops import cli
from mbaops.selection import cache, explain, force
from mbaops.selection.choice import choices
from python_tests.selection.process import start_afresh


@pytest.fixture
def layer(monkeypatch):
    """A layer on which every candidate is slow except "transposed", which is not the default."""
    candidates = choices["depthwise"].candidates
    for name, candidate in candidates.items():

        def slow(*arguments, run=candidate.run):
            time.sleep(0.02)
            return run(*arguments)

        if name != "transposed":
            monkeypatch.setitem(candidates, name, candidate._replace(run=slow))
    return mbaops.nn.DepthwiseConv2d(4, 3, padding=1).requires_grad_(False)


def decision_for(layer, width=40):
    with explain() as decisions:
        layer(torch.randn(1, 4, 9, width))
    return decisions[0].candidate, decisions[0].reason.partition(":")[0]


def tuned_file(layer):
    (path,) = mbaops.tune(layer, torch.randn(1, 4, 9, 40)).files
    start_afresh()
    return path


def test_the_fastest_candidate_runs_on_similar_shapes_here_and_in_later_processes(layer):
    assert decision_for(layer) == ("nchw", "default")
    report = mbaops.tune(layer, torch.randn(1, 4, 9, 40))
    assert "depthwise on 1x4x9x40: transposed takes" in str(report)
    assert decision_for(layer) == decision_for(layer, 45) == ("transposed", "tuned")
    assert decision_for(layer, 400) == ("nchw", "default")
    script = """
import torch, mbaops
with mbaops.selection.explain() as decisions:
    mbaops.ops.depthwise_conv2d(torch.randn(1, 4, 9, 40), torch.randn(4, 1, 3, 3), padding=1)
print(decisions[0].candidate)
"""
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | threads)
    assert printed.split() == [b"transposed"]


def test_compiled_code_takes_the_tuned_choice(layer):
    tuned_file(layer)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    assert decision_for(compiled) == ("transposed", "tuned")


def test_verdicts_hold_only_for_their_thread_count_and_versions(layer, monkeypatch, two_threads):
    tuned_file(layer)
    torch.set_num_threads(3)
    assert decision_for(layer) == ("nchw", "default")
    torch.set_num_threads(2)
    assert decision_for(layer) == ("transposed", "tuned")
    monkeypatch.setattr(torch, "__version__", "99.0")
    start_afresh()
    assert decision_for(layer) == ("nchw", "default")


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: b"\xff\x00" * 9,
        lambda text: b"[1, 2]",
        lambda text: b"[" * 10**5,
        lambda text: b'{"depthwise": 3}',
        lambda text: text.replace(b'"transposed"', b'["stock"]'),
        lambda text: text.replace(b'"transposed"', b'"removed"'),
        lambda text: text.replace(b'"transposed"', b'"nhwc"'),
    ],
    ids=["cut", "binary", "list", "deep", "number", "no name", "unknown name", "unable"],
)
def test_a_damaged_file_is_ignored_and_then_replaced(layer, damage):
    path = tuned_file(layer)
    path.write_bytes(damage(path.read_bytes()))
    assert decision_for(layer) == ("nchw", "default")
    tuned_file(layer)
    assert decision_for(layer) == ("transposed", "tuned")


def test_a_folder_that_cannot_be_written_keeps_the_choices_in_memory(layer, folder):
    folder.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="for this process only"):
        assert not mbaops.tune(layer, torch.randn(1, 4, 9, 40)).files
    assert decision_for(layer) == ("transposed", "tuned")


def test_processes_that_share_the_file_keep_each_others_verdicts(layer):
    decision_for(layer)  # this process has read the empty folder
    earlier = copy.deepcopy(cache.loaded)
    path = tuned_file(layer)
    cache.loaded.update(earlier)
    mbaops.tune(layer, torch.randn(1, 4, 9, 400))
    assert len(json.loads(path.read_text())["depthwise"]) == 2


def test_tuning_a_training_step_changes_nothing_but_the_choices():
    model = nn.Sequential(mbaops.nn.ESP(10), nn.Dropout(), mbaops.nn.OMRB(10), mbaops.nn.DBASPP(10))
    x = torch.randn(2, 10, 12, 33, requires_grad=True)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = mbaops.tune(model, x)
    timed = {timing.op for timing in report.timings}
    assert {"esp", "dbaspp", "mrb", "depthwise_backward", "norm_act"} <= timed
    assert all(len(timing.seconds) > 1 for timing in report.timings)
    assert torch.equal(torch.get_rng_state(), generator)
    assert x.grad is None and all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with mbaops.use_reference():
        expected = model.eval()(x)
    torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-4)


def test_the_command_tunes_a_model_folder(tmp_path, folder, capsys, monkeypatch):
    monkeypatch.setattr("mbaops.cli.commands.keep_freed_memory", lambda: None)
    mbaops.save(mbaops.create_model("espnet", 2, p=1, q=1), tmp_path / "model")
    assert not cli.main(["tune", str(tmp_path / "model"), "--size", "40", "48", "--device", "cpu"])
    (path,) = folder.iterdir()
    assert f"The choices are kept in {path}" in capsys.readouterr().out
    assert "esp" in json.loads(path.read_text())


def test_another_threads_calls_are_not_timed(layer):
    class Waiting(nn.Module):
        def forward(self, x):
            thread = threading.Thread(target=layer, args=[x])
            thread.start()
            thread.join()
            return x.relu_()

    x, calls = torch.randn(1, 4, 9, 40, requires_grad=True) * 2, []
    layer.register_forward_hook(lambda *_: calls.append("returned"))
    assert not mbaops.tune(Waiting(), x).timings and calls


@pytest.mark.parametrize(
    ("op", "conv", "dtype"),
    [
        ("dense_conv_backward", nn.Conv2d(3, 48, 1, 2), torch.float32),
        ("depthwise_backward", nn.Conv2d(8, 8, 3, 1, 9, 9, 8), torch.bfloat16),
    ],
)
def test_stock_never_runs_where_it_corrupts_memory(op, conv, dtype):
    x = torch.empty(2, conv.in_channels, 28, 32, memory_format=torch.channels_last).normal_()
    with force(**{op: "stock"}), explain() as decisions:
        mbaops.fusion.run([conv.to(dtype)], x.to(dtype))
    (decision,) = (d for d in decisions if d.op == op)
    assert decision.candidate != "stock"
