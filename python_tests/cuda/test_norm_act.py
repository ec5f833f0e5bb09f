"""How the CUDA norm shares out small and large maps, and the launches that this takes."""

import pytest
import torch

from mbaops.reference.activation import PRELU
from python_tests.emulator.library import emulated
from python_tests.ops.contract import CHANNELS_LAST, check
from python_tests.ops.specs import norm_act as spec

SMALL, LARGE = (2, 8, 9, 11), (2, 4, 92, 91)


@pytest.mark.parametrize("layout", [torch.contiguous_format, CHANNELS_LAST], ids=["nchw", "nhwc"])
@pytest.mark.parametrize(
    ("shape", "more", "training", "launches"),
    [
        (SMALL, (), True, 2),
        (SMALL, (3, 16, 1), True, 2),
        (SMALL, (1, 1, 1, 1), True, 4),
        (SMALL, (), False, 2),
        (LARGE, (), True, 4),
        (LARGE, (1,), True, 4),
        (LARGE, (), False, 3),
    ],
    ids=str,
)
def test_results_and_launches_of_both_passes(layout, shape, more, training, launches):
    arguments = spec.arguments(shape, PRELU, training, not more, more)
    with emulated(reverse=training, multiprocessors=4) as counters:
        check(spec.SPECS[not training], arguments, torch.float32, "cpu", layout)
        assert counters.launches == launches


def test_many_parts_of_a_half_type_map():
    """A thread then adds up the sums of several blocks, for eight channels."""
    with emulated(multiprocessors=132):
        arguments = spec.arguments((1, 33, 140, 128), PRELU, True)
        check(spec.SPECS[0], arguments, torch.bfloat16, "cpu", CHANNELS_LAST)
