"""Counts each op's memory traffic in the emulator, against the least that it could move.

`python -m python_tests.emulator.traffic` prints the table in docs/cuda-kernels.md.
With an argument, it prints only the rows whose names contain it.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch

from mbaops import ops
from mbaops.ops.mrb import mrb_hidden
from mbaops.ops.omrb import omrb_paths
from mbaops.reference.activation import PRELU
from mbaops.reference.epilogue import Epilogue
from mbaops.reference.omrb import Paths
from python_tests.emulator.library import emulated
from python_tests.ops.specs.esp_pyramid import esp_pyramid
from python_tests.ops.specs.norm_act import norm_act

LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}
SECTOR_BYTES = 32


@dataclass
class Case:
    """Shapes give floating-point inputs. There are few channels or images, but real map sizes."""

    name: str
    op: Callable
    inputs: Callable[[], list]
    memory_bound: bool = True
    dtypes: tuple = (torch.float32, torch.bfloat16)
    layouts: tuple = tuple(LAYOUTS)
    backward: bool = True
    backward_reads_inputs: bool = True
    wide: tuple = ()  # indices of the inputs that stay float32


def depthwise(height, width, rate, window=3, stride=1):
    padding = rate * (window // 2)
    step = f"rate {rate}" if stride == 1 else f"stride {stride}"
    return Case(
        f"depthwise {window}x{window}, {height}x{width}, {step}",
        lambda x, weight: ops.depthwise_conv2d(x, weight, None, stride, padding, rate),
        lambda: [torch.randn(1, 64, height, width), torch.randn(64, 1, window, window)],
        memory_bound=window == 3,
    )


def norm_prelu(training):
    def op(x, *learned):
        statistics = torch.zeros(64), torch.ones(64)
        return norm_act(x, Epilogue(*statistics, *learned, 1e-3, PRELU, training))

    return Case(
        f"BN + PReLU, 33x33, {'batch' if training else 'running'} statistics",
        op,
        lambda: [torch.randn(2, 64, 33, 33), *torch.randn(3, 64)],
        memory_bound=not training,
        wide=(1, 2, 3),
    )


def both_omrb_paths(z, *learned):
    paths = omrb_paths(z, Paths(Epilogue(None, None, *learned[:2]), *learned[2:], 1e-6))
    return torch.stack([path.permute(0, 2, 3, 1) for path in paths])


def mrb_layers(*shapes):
    return [t for shape in shapes for t in (torch.randn(shape), torch.randn(shape[0]))]


CASES = [
    depthwise(33, 33, 12),
    depthwise(65, 65, 1),
    depthwise(64, 128, 16),
    depthwise(112, 112, 1, stride=2),
    depthwise(56, 56, 1, window=7),
    Case(
        "CAP concat, four of 33x33",
        lambda weights, *branches: ops.cap_concat(branches, weights),
        lambda: [torch.randn(4), *(torch.randn(2, 64, 33, 33) for _ in range(4))],
        wide=(0,),
    ),
    norm_prelu(training=False),
    norm_prelu(training=True),
    Case(
        "OMRB's two norms, 256x33x33",
        both_omrb_paths,
        lambda: [torch.randn(1, 256, 33, 33), *torch.randn(4, 256)],
        layouts=("nhwc",),
        wide=(1, 2, 3, 4),
    ),
    Case(
        "MRB between its products, 33x33",
        mrb_hidden,
        lambda: [torch.randn(1, 128, 33, 33), *mrb_layers((128, 1, 3, 3))],
        layouts=("nhwc",),
    ),
    Case(
        "fused MRB, 64x36x48",
        ops.mrb,
        lambda: [
            torch.randn(1, 64, 36, 48),
            *mrb_layers((256, 64, 1, 1), (256, 1, 3, 3), (64, 256, 1, 1)),
        ],
        memory_bound=False,
        dtypes=(torch.bfloat16,),
        layouts=("nhwc",),
        backward=False,
    ),
    Case(
        "ESP pyramid, 128x45x60",
        lambda x, residual, *weights: esp_pyramid(x, weights, residual=residual),
        lambda: [
            torch.randn(1, 25, 45, 60),
            torch.randn(1, 128, 45, 60),
            *(torch.randn(outputs, 25, 3, 3) for outputs in (28, 25, 25, 25, 25)),
        ],
        memory_bound=False,
        dtypes=(torch.bfloat16,),
        layouts=("nchw",),
    ),
    Case(
        "CARAFE from logits, 25x42, window 5",
        lambda x, logits: ops.carafe_from_logits(x, logits, 5),
        lambda: [torch.randn(1, 256, 25, 42), torch.randn(1, 100, 25, 42)],
        memory_bound=False,
    ),
    Case(
        "argmax, 21x65x65 to 257x257",
        lambda logits: ops.upsample_argmax(logits, (257, 257)),
        lambda: [torch.randn(1, 21, 65, 65)],
        memory_bound=False,
        backward=False,
    ),
    Case(
        "cross-entropy, 21x65x65 to 257x257",
        ops.upsample_cross_entropy,
        lambda: [torch.randn(1, 21, 65, 65), torch.randint(21, (1, 257, 257))],
        memory_bound=False,
        backward_reads_inputs=False,
    ),
]


@dataclass
class Count:
    least_bytes: int
    counters: dict

    def ratio(self, sectors):
        return SECTOR_BYTES * self.counters[sectors] / self.least_bytes

    @property
    def wide_share(self):
        return self.counters["wide_bytes"] / self.counters["global_bytes"]

    @property
    def conflict_share(self):
        return self.counters["bank_conflicts"] / max(self.counters["shared_wavefronts"], 1)


def _bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def count(case, dtype, layout):
    """Counts by pass. With one multiprocessor, tiles are those of a problem that fills a GPU."""

    def place(index, tensor):
        if tensor.is_floating_point() and index not in case.wide:
            tensor = tensor.to(dtype)
        return tensor.contiguous(memory_format=LAYOUTS[layout]) if tensor.dim() == 4 else tensor

    inputs = [place(*item) for item in enumerate(case.inputs())]
    with emulated(count_traffic=True, multiprocessors=1) as counters:
        out = case.op(*inputs)
    counts = {"forward": Count(_bytes([*inputs, out]), counters.as_dict())}
    if not case.backward:
        return counts

    leaves = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]
    if case.backward_reads_inputs:
        with emulated():
            out = case.op(*inputs)
    with emulated(count_traffic=True, multiprocessors=1) as counters:
        if not case.backward_reads_inputs:  # the forward pass makes the gradient
            out = case.op(*inputs)
        grads = torch.autograd.grad(out, leaves, torch.randn_like(out))
    return counts | {"backward": Count(_bytes([out, *inputs, *grads]), counters.as_dict())}


def table(part_of_name=""):
    """Each figure is the worst among the case's types."""
    yield "| Case | Layout | Memory | L2 | Requests | 128-bit | Conflicts |"
    yield "|---|---|---|---|---|---|---|"
    for case in CASES:
        for layout in case.layouts if part_of_name in case.name else ():
            by_type = [count(case, dtype, layout).values() for dtype in case.dtypes]
            passes = list(zip(*by_type, strict=True))
            cells = [
                *(
                    [f"{max(c.ratio(f'{level}_sectors') for c in p):.2f}" for p in passes]
                    for level in ("launch", "block", "request")
                ),
                [f"{min(c.wide_share for c in p):.0%}" for p in passes],
                [f"{max(c.conflict_share for c in p):.0%}" for p in passes],
            ]
            name = case.name if layout == case.layouts[0] else ""
            yield "| " + " | ".join([name, layout, *map(" / ".join, cells)]) + " |"


if __name__ == "__main__":
    for row in table(*sys.argv[1:]):
        print(row, flush=True)
