"""Counts the kernels that a module would launch on a GPU, with no GPU.

The emulator counts our launches exactly. Each of PyTorch's operators that is not a view counts as
one, with the exceptions in `_cost`. To list a case's launches:

    python -m python_tests.cuda.launches OMRB --modes frozen train --dtype float16 --list
"""

import argparse
import copy
from collections import Counter
from contextlib import ExitStack, nullcontext
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import mbaops
from mbaops.models import create_model
from python_tests.emulator.library import emulated

_FREE = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_permuted"),
    *("_unsafe_view", "lift_fresh", "resize_", "set_", "_local_scalar_dense", "promote_types"),
    *("scalar_tensor", "as_strided_", "squeeze_", "unsqueeze_", "t_", "transpose_", "detach_"),
    *("unsafe_split", "unsafe_split_with_sizes", "is_same_size"),
}
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _cost(op, args):
    name = op.overloadpacket.__name__
    if op.is_view or name in _FREE or op.namespace == "profiler":
        return 0
    if name == "convolution":
        return 1 + (args[2] is not None)  # the bias is added after cuDNN's kernel
    if name == "convolution_backward":
        return sum(args[-1])  # one for each gradient
    if name == "native_batch_norm":
        return 3 if args[5] else 1
    return 2 if name == "native_batch_norm_backward" else 1


class Launches(TorchDispatchMode):
    """Within `emulated()`, gathers the name of the operator behind each launch."""

    def __init__(self, counters):
        super().__init__()
        self.counters, self.names = counters, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "mbaops":
            self.names += [op.overloadpacket.__name__] * _cost(op, args)
            return op(*args, **kwargs or {})
        before = self.counters.launches
        with self:  # a binding may call PyTorch's operators, for example to copy an argument
            out = op.redispatch(_CPU, *args, **kwargs or {})
        self.names += [f"mbaops.{op.overloadpacket.__name__}"] * (self.counters.launches - before)
        return out


def _dropout(x, p=0.5, training=True, inplace=False):
    """On a GPU dropout is one operator. On the CPU it is three."""
    return torch.native_dropout(x, p, True)[0] if training and p else x


def count(module, x, mode, dtype=None, stock=False):
    """The names of the launches of a second call of a copy of ``module``.

    ``mode`` is "frozen", "eval" or "train", and ``dtype`` is that of autocast.
    """
    training = mode == "train"
    with emulated() as counters, ExitStack() as stack:
        stack.enter_context(mock.patch.object(F, "dropout", _dropout))
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=True))
        stack.enter_context(torch.set_grad_enabled(training))
        stack.enter_context(mbaops.use_reference() if stock else nullcontext())
        frozen = mode == "frozen" and not stock
        module = mbaops.freeze(module) if frozen else copy.deepcopy(module).train(training)
        # An image needs no gradient, and it is the only input that autocast finds in float32.
        x = x if x.shape[1] == 3 else x.to(dtype or x.dtype).detach().requires_grad_(training)
        inputs = [t for t in (x, *module.parameters()) if t.requires_grad]
        for _ in range(1 + frozen):  # a frozen module prepares its weights in its first call
            with (
                Launches(counters) as launches,
                torch.autocast("cpu", dtype, enabled=dtype is not None),
            ):
                out = module(x)
        if training:
            grad = torch.ones_like(out)
            with launches:
                torch.autograd.grad(out, inputs, grad, allow_unused=True)
    return launches.names


class Case(NamedTuple):
    build: object
    shape: tuple
    #: The most launches in frozen inference and in a training step.
    budget: tuple
    #: Whether mbaops runs it after `patch`.
    patched: bool = False

    def count(self, mode, dtype=None, stock=False, nhwc=False):
        module, x = self.build(), torch.randn(self.shape)
        if self.patched and not stock:
            mbaops.patch(module)
        x = x.contiguous(memory_format=torch.channels_last) if nhwc else x
        return count(module, x, mode, dtype, stock)


def _mobilenet():
    import timm

    return timm.create_model("mobilenetv2_100", num_classes=10)


# The maps are small and some layers narrow, so that the emulator is quick.
CASES = {
    "OMRB": Case(lambda: mbaops.nn.OMRB(320, 256), (2, 320, 5, 7), (5, 22)),
    "MBA-ASPP": Case(
        lambda: mbaops.nn.MBAASPP(16, 16, branch_channels=16, transformer_channels=16),
        (2, 16, 33, 33),
        (90, 360),
    ),
    "DB-ASPP": Case(lambda: mbaops.nn.DBASPP(32), (2, 32, 12, 16), (24, 90)),
    "MPFA": Case(lambda: mbaops.nn.MPFA(32, 32), (2, 32, 9, 17), (45, 230)),
    "espnet": Case(lambda: create_model("espnet", 5), (2, 3, 32, 48), (50, 300)),
    "espnet_dbaspp": Case(lambda: create_model("espnet_dbaspp", 5), (2, 3, 32, 48), (70, 420)),
    "MobileNetV2": Case(_mobilenet, (2, 3, 64, 64), (100, 450), patched=True),
}


def main():
    parser = argparse.ArgumentParser(description="Prints launches as stock / mbaops.")
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--modes", nargs="+", default=["frozen", "train"])
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], help="for autocast")
    parser.add_argument("--nhwc", action="store_true")
    parser.add_argument("--list", action="store_true", help="also count by operator")
    options = parser.parse_args()
    dtype = options.dtype and getattr(torch, options.dtype)
    for name in options.cases:
        for mode in options.modes:
            stock, ours = (CASES[name].count(mode, dtype, s, options.nhwc) for s in (True, False))
            own = sum(launch.startswith("mbaops.") for launch in ours)
            print(f"{name:14} {mode:6} {len(stock):5} / {len(ours):4}, {own} of them our kernels")
            if options.list:
                print("   ", ", ".join(f"{n} {op}" for op, n in Counter(ours).most_common()))


if __name__ == "__main__":
    main()
