"""The budgets of kernel launches, which bound a GPU's time on small inputs."""

import pytest
import torch

from python_tests.cuda.launches import CASES


@pytest.mark.parametrize("nhwc", [False, True], ids=["nchw", "nhwc"])
@pytest.mark.parametrize("dtype", [None, torch.float16], ids=["float32", "autocast"])
@pytest.mark.parametrize("mode", ["frozen", "train"])
@pytest.mark.parametrize("name", CASES)
def test_budget(name, mode, dtype, nhwc):
    launches = CASES[name].count(mode, dtype, nhwc=nhwc)
    assert len(launches) <= CASES[name].budget[mode == "train"], launches
    assert any(launch.startswith("mbaops.") for launch in launches)
