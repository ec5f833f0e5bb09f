"""How an op describes itself to the contract suite, and how the suite runs and compares it."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mbaops import native
from mbaops.reference.geometry import ConvGeometry
from mbaops.selection.choice import choices

CHANNELS_LAST = torch.channels_last


@dataclass
class Spec:
    """An op under contract. Arguments are dicts of keywords, with float64 tensors or lists of them.

    The first example is tiny, for gradcheck, and its first argument is the input map. The others
    span several tiles of every specialised path, yet stay small enough for the emulator.
    """

    name: str
    choices: (
        str  # the names of its choices of candidate; a back end with no kernel for it is skipped
    )
    op: Callable
    reference: Callable
    examples: list[Callable[[], dict]]
    draw: Callable  # random.Random -> arguments
    # (keywords that replace some of the first example's, a pattern that the error matches)
    errors: list[tuple[Callable[[dict], dict], str]] = field(default_factory=list)
    constants: tuple[str, ...] = ()  # get no gradient; compared after the call, which may set them
    wide: tuple[str, ...] = ()  # stay float32 beside half inputs
    batched: tuple[str, ...] = ()  # have a batch dimension; by default the first argument
    dtypes: tuple = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
    local: bool = True  # a NaN spreads no further than in the reference
    # Several layers with kinks. In a half type the few values that rounding moves across one decide
    # a gradient's error, so test_mrb_half_types.py holds those to stock's over many draws.
    chained: bool = False

    def has_kernel(self, device):
        needed = {
            candidate.kernel for candidate in choices[self.choices.split()[0]].candidates.values()
        }
        return bool(needed & native.backends[device].kernels)

    def require_kernel(self, device):
        if not self.has_kernel(device):
            pytest.skip(f"this back end leaves {self.name} to stock PyTorch")


class RawCalls(TorchDispatchMode):
    """Records the calls of mbaops' raw ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "mbaops":
            self.calls.append((op, map_tensors(lambda t: t.detach().clone(), args)))
        return op(*args, **(kwargs or {}))

    @property
    def names(self):
        return {op.name().removeprefix("mbaops::") for op, _ in self.calls}


def all_specs():
    modules = pkgutil.iter_modules([str(Path(__file__).with_name("specs"))])
    return [s for m in modules for s in import_module(f"python_tests.ops.specs.{m.name}").SPECS]


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def geometry(stride, padding, dilation):
    pairs = [(n, n) if isinstance(n, int) else n for n in (stride, padding, dilation)]
    return ConvGeometry(*pairs[0], *pairs[1], *pairs[2])


def map_tensors(function, arguments):
    return tree_map_only(torch.Tensor, function, arguments)


def tensors_of(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def prepare(spec, arguments, dtype, device="cpu", layout=torch.contiguous_format):
    """Fresh copies of the arguments in a dtype, on a device, with maps in a memory format."""

    def place(name, tensor):
        if tensor.is_floating_point():
            wide = name in spec.wide
            tensor = tensor.to(torch.promote_types(dtype, torch.float32) if wide else dtype)
        memory_format = layout if tensor.dim() == 4 else torch.contiguous_format
        return tensor.detach().to(device, memory_format=memory_format, copy=True)

    return {
        name: map_tensors(lambda tensor, name=name: place(name, tensor), value)
        for name, value in arguments.items()
    }


def differentiable(spec, arguments):
    """The tensors that get a gradient, by name."""
    return {
        f"{name}[{i}]": tensor
        for name, value in arguments.items()
        for i, tensor in enumerate(tensors_of(value))
        if name not in spec.constants and tensor.is_floating_point()
    }


def upstream(out):
    """A fixed gradient for an output, exact in every dtype."""
    generator = torch.Generator().manual_seed(out.numel())
    grad = torch.randn(out.shape, generator=generator).bfloat16().half()
    return torch.empty_like(out).copy_(grad)


def run(spec, function, arguments, grad=upstream, only=None):
    """The output, the gradients (of `only`, if given) and the constants after the call, by name."""
    leaves = differentiable(spec, arguments)
    leaves = {name: t.requires_grad_() for name, t in leaves.items() if only in (None, name)}
    out = function(**arguments)
    results = {"output": out.detach()}
    if out.is_floating_point():
        grads = torch.autograd.grad(out, list(leaves.values()), grad(out))
        results |= {f"gradient of {name}": g for name, g in zip(leaves, grads, strict=True)}
    for name in spec.constants:
        results |= {f"{name}[{i}]": t for i, t in enumerate(tensors_of(arguments.get(name)))}
    return results


def exact(spec, arguments, **options):
    """The float64 reference's results on the same, already rounded, values."""
    return run(spec, spec.reference, prepare(spec, arguments, torch.float64), **options)


def error(actual, expected):
    """The norm of the difference, relative to that of the expected values."""
    difference = (actual.cpu().double() - expected.cpu().double()).norm()
    return float(difference / expected.double().norm().clamp_min(1e-30).cpu())


def assert_accurate(actual, expected, dtype, stock=None):
    """Under 1e-4 in float32. In half types: one rounding, or else as good as stock PyTorch."""
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        assert value.shape == expected[name].shape, name
        if not value.is_floating_point():
            # Rounding may settle a near tie either way.
            assert (value.cpu() != expected[name]).sum() <= value.numel() // 1000, name
            continue
        limit = {torch.float64: 1e-11, torch.float32: 1e-4}.get(dtype, torch.finfo(dtype).eps / 2)
        found = error(value, expected[name])
        if not found <= limit and stock and dtype.itemsize == 2:
            limit = 1.1 * error(stock()[name], expected[name])  # both errors are random
        assert found <= limit, f"{name}: relative error {found:.2e}, limit {limit:.2e}"


def check(spec, arguments, dtype, device="cpu", layout=torch.contiguous_format):
    """Holds the op's output and gradients to the reference's, and returns them."""
    given = prepare(spec, arguments, dtype, device, layout)
    expected = exact(spec, given)
    actual = run(spec, spec.op, given)

    def stock():
        return run(spec, spec.reference, prepare(spec, arguments, dtype, device, layout))

    judged = [actual]
    if spec.chained and dtype.itemsize == 2:
        assert all(value.isfinite().all() for value in actual.values())
        with torch.no_grad():  # inference has kernels of its own in half types
            inferred = spec.op(**prepare(spec, arguments, dtype, device, layout))
        judged = [{"output": actual["output"]}, {"output": inferred}]
        expected = {"output": expected["output"]}
    for results in judged:
        assert_accurate(results, expected, dtype, stock)
    return actual
