"""Every case under pytest-benchmark: `pytest bench -k depthwise`.

The harness compares with the peers and prints its row; pytest-benchmark keeps our own times, with
that row as extra info, for `--benchmark-save` and `--benchmark-compare`.
"""

from dataclasses import asdict

import pytest
import torch

from mbaops.benchmarks.case import all_cases
from mbaops.benchmarks.contenders import Setting, our_steps
from mbaops.benchmarks.suite import HEADER, format_row, measure_case

RUNS = [pytest.param(c, mode, id=f"{c.name}-{mode}") for c in all_cases() for mode in c.targets]


@pytest.mark.parametrize(("case", "mode"), RUNS)
def test_speed(benchmark, capsys, case, mode):
    setting = Setting(mode == "train", "cuda" if torch.cuda.is_available() else "cpu")
    result = measure_case(case, setting)
    step = our_steps(case.build(), setting)[min(result.ours, key=result.ours.get)]
    benchmark.group = case.name.split("/")[0]
    benchmark.extra_info.update(asdict(result), ratio=result.ratio)
    out, *_ = benchmark(lambda: (step(), torch.get_device_module(setting.device).synchronize())[0])
    assert out.isfinite().all()
    with capsys.disabled():
        print(f"\n{HEADER}\n{format_row(result)}")
