"""In half types the MRB and the OMRB are, on average, as accurate as stock PyTorch.

Their gradients' errors come mostly from the few values that rounding moves across the kink of a
ReLU or a Hardswish, so on any one input either path may be the worse by far.
"""

from collections import defaultdict

import pytest
import torch

from python_tests.ops.contract import CHANNELS_LAST, error, exact, prepare, run
from python_tests.ops.specs import mrb, omrb

half_types = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@half_types
@pytest.mark.parametrize("spec", [mrb.SPECS[0], *omrb.SPECS], ids=lambda spec: spec.name)
def test_values_and_gradients(spec, backend, dtype):
    spec.require_kernel(backend)
    squares = defaultdict(lambda: torch.zeros(2))
    for draw in range(4 * len(spec.examples)):
        layout = CHANNELS_LAST if draw % 2 else torch.contiguous_format
        arguments = spec.examples[draw // 4]()
        expected = exact(spec, prepare(spec, arguments, dtype))
        for path, function in enumerate((spec.op, spec.reference)):
            found = run(spec, function, prepare(spec, arguments, dtype, backend, layout))
            assert found["output"].dtype == dtype
            for name, value in found.items():
                squares[name][path] += value.numel() * error(value, expected[name]) ** 2 + 1e-9
    worse = {name for name, (ours, stock) in squares.items() if not ours <= 1.1**2 * stock}
    assert not worse, {name: squares[name].sqrt() for name in worse}


@half_types
def test_inference(backend, dtype):
    spec = mrb.SPECS[0]
    spec.require_kernel(backend)
    for example in spec.examples[1:]:
        arguments = prepare(spec, example(), dtype, backend, CHANNELS_LAST)
        expected = spec.reference(**prepare(spec, arguments, torch.float64))
        stock = error(spec.reference(**arguments), expected)
        assert error(spec.op(**arguments), expected) <= 1.1 * stock
