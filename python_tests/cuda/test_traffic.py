"""The memory-bound kernels move little more than they must."""

import pytest

from python_tests.emulator.traffic import CASES, count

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
