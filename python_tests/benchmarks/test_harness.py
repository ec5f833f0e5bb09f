import gc
import json
import signal
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from mbaops.benchmarks import run, timing
from mbaops.benchmarks.case import Workload, all_cases
from mbaops.benchmarks.contenders import Setting, our_steps, peer_steps
from mbaops.benchmarks.harness import check_results, measure
from mbaops.errors import InputError


def test_prints_and_saves_both_modes(tmp_path, capsys):
    name = "depthwise/1x16x16x16-k3-s1-r1"
    results = run([name], quick=True, json_path=tmp_path / "times.json", device="cpu")
    assert capsys.readouterr().out.count(name) == 2
    saved = json.loads((tmp_path / "times.json").read_text())["results"]
    assert [row["mode"] for row in saved] == ["forward", "train"]
    for row, result in zip(saved, results, strict=True):
        assert result.ratio == min(row["peers"].values()) / min(row["ours"].values())
        assert row["floor"] > 0
        assert row["our_memory"] >= 16**3 * 4 / 1e6


def test_refuses_to_time_a_wrong_result():
    workload = Workload(torch.sin, torch.cos, [torch.randn(1, 2, 3, 4)])
    with pytest.raises(AssertionError, match="is off by"):
        measure("wrong", workload, Setting(train=False), quick=True)


def test_stocks_own_rounding_in_a_half_type_refuses_nothing():
    x = torch.randn(1, 2, 3, 4, requires_grad=True)
    workload = Workload(torch.sin, lambda x: (x + 200 - 200).sin(), [x])
    setting = Setting(True, dtype=torch.bfloat16)
    check_results("right", workload, setting, our_steps(workload, setting))
    workload.ours = workload.stock
    with pytest.raises(AssertionError, match="is off by"):
        check_results("wrong", workload, setting, our_steps(workload, setting))


def test_the_runtimes_compute_the_same():
    pytest.importorskip("onnxruntime")
    conv, x = torch.nn.Conv2d(2, 3, 3), torch.randn(1, 2, 6, 6)
    steps = peer_steps(Workload(conv, conv, [x]), Setting(train=False), quick=False)
    assert "compiled nhwc" in steps
    torch.testing.assert_close(steps["onnxruntime"]()[0], conv(x))


def test_int8_and_a_runtime_that_cannot_be_held_are_shown_but_not_counted(tmp_path, monkeypatch):
    if not find_spec("openvino"):
        pytest.skip("needs openvino")
    network, x, setting = torch.nn.Conv2d(3, 4, 3), torch.randn(1, 3, 6, 6), Setting(train=False)
    workload = Workload(network, network, [x])
    steps = partial(peer_steps, workload, setting, False, compiles=False, cache=tmp_path)
    assert 0 < torch.dist(steps()["openvino int8"]()[0], network(x)) < 0.05 * network(x).norm()

    monkeypatch.delattr(torch.onnx, "export")  # The second time, the files come from the cache.
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    result = measure("network", workload, setting, quick=True, peers=steps())
    assert set(result.beside) == {"openvino int8", "onnxruntime unheld"}
    assert set(result.peers) == {"eager nchw", "eager nhwc", "openvino"}

    gc.collect()  # With OpenVINO's models gone, a signal must still find a stack to run on.
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous)


def test_peak_memory_counts_temporaries():
    assert timing.peak_bytes(lambda: (torch.ones(1000) + 1).sum()) == pytest.approx(8000, abs=50)


def test_names_are_unique_and_unknown_ones_are_refused():
    names = [case.name for case in all_cases()]
    assert len(names) == len(set(names))
    with pytest.raises(InputError, match=r"no benchmark is named 'fft'.*depthwise"):
        run(["fft"])
