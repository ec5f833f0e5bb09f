"""The memory-bound kernels move little more than they must."""

import pytest
import torch

from python_tests.emulator.traffic import CASES, LAYOUTS, count

RUNS = [
    pytest.param(case, case.dtypes[-1], layout, id=f"{case.name}-{layout}")
    for case in CASES
    for layout in case.layouts
    if case.memory_bound
]


@pytest.mark.parametrize(("case", "dtype", "layout"), RUNS)
def test_traffic_is_near_the_minimum(case, dtype, layout):
    for direction, counted in count(case, dtype, layout).items():
        assert 0.99 <= counted.ratio("launch_sectors") <= counted.ratio("block_sectors"), direction
        assert counted.ratio("block_sectors") <= 1.3, direction


@pytest.mark.parametrize("layout", LAYOUTS)
def test_carafe_reads_the_gradient_of_its_output_once(layout):
    """A second read would add 0.59 to the ratio."""
    case = next(case for case in CASES if case.name.startswith("CARAFE"))
    assert count(case, torch.float32, layout)["backward"].ratio("launch_sectors") <= 1.3
