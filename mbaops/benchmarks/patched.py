"""Times a user's own model patched against unpatched."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from mbaops.benchmarks import timing
from mbaops.benchmarks.contenders import Setting, make_step
from mbaops.errors import InputError
from mbaops.ops.layout import is_nhwc
from mbaops.patching import PatchReport, patch, unpatch

Mode = Literal["forward", "train"]


@dataclass(frozen=True)
class PatchTiming:
    """One mode's median milliseconds and peak megabytes."""

    unpatched_ms: float
    patched_ms: float
    unpatched_mb: float
    patched_mb: float

    @property
    def speedup(self) -> float:
        return self.unpatched_ms / self.patched_ms


@dataclass(frozen=True)
class PatchComparison:
    """`difference` is the relative error norm between the two outputs in evaluation."""

    report: PatchReport
    timings: dict[str, PatchTiming]
    difference: float

    def __repr__(self) -> str:
        rows = [
            f"{mode:8}{t.unpatched_ms:12.4g}{t.patched_ms:12.4g}{t.speedup:8.2f}x"
            f"{t.unpatched_mb:14.1f}{t.patched_mb:12.1f}"
            for mode, t in self.timings.items()
        ]
        header = "mode    unpatched ms  patched ms  speedup  unpatched MB  patched MB"
        footer = (
            f"{len(self.report.replaced)} layers patched; "
            f"the outputs differ by a relative {self.difference:.1e}"
        )
        return "\n".join([header, *rows, footer])


def _leaves(value: object) -> list[object]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


class SingleOutput(nn.Module):
    """A model that returns a dict or a sequence, as one that returns one tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        leaves = _leaves(self.model(*inputs))
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
        if not outputs:
            raise InputError("the model returned no floating-point tensor to compare")
        return outputs[0] if len(outputs) == 1 else torch.cat([out.flatten() for out in outputs])


def compare_patched(
    model: nn.Module,
    *inputs: Tensor,
    modes: Sequence[Mode] = ("forward", "train"),
    seconds: float = 2.0,
) -> PatchComparison:
    """Times copies of `model`, patched and unpatched, in turns. `model` itself is not changed.

    Args:
        model: any module, patched or not, that is called as `model(*inputs)`.
        inputs: the first sets the device, the memory format and the precision. With a half type,
            the model runs under autocast.
        modes: "forward" is evaluation without gradients; "train" is a forward and a backward pass.
        seconds: the least time to spend on each mode.
    """
    if not inputs or not all(isinstance(tensor, Tensor) for tensor in inputs):
        raise InputError("compare_patched: give the model's inputs as tensors, after the model")
    if not set(modes) <= {"forward", "train"}:
        raise InputError(
            f"compare_patched: modes is a list of 'forward' and 'train', got {modes!r}"
        )
    first = inputs[0]
    last = is_nhwc(first)
    layout = torch.channels_last if last else torch.contiguous_format
    if first.device.type not in ("cpu", "cuda"):
        raise InputError(f"compare_patched: mbaops has no kernels for {first.device.type} tensors")
    device, dtype = str(first.device), first.dtype if first.is_floating_point() else torch.float32

    unpatched = unpatch(copy.deepcopy(model))
    patched = copy.deepcopy(unpatched)
    report = patch(patched)

    def steps(train: bool) -> dict[str, timing.Step]:
        setting = Setting(train, device, dtype)
        models = {"unpatched": unpatched, "patched": patched}
        return {k: make_step(SingleOutput(m), inputs, setting, layout) for k, m in models.items()}

    expected, actual = (step()[0].double() for step in steps(False).values())
    difference = float((actual - expected).norm() / expected.norm().clamp_min(1e-300))
    timings = {}
    for mode in modes:
        contenders = steps(mode == "train")
        times = timing.time_in_turns(contenders, device, seconds)
        timings[str(mode)] = PatchTiming(
            *(1e3 * times[name] for name in contenders),
            *(timing.peak_bytes(step, device) / 1e6 for step in contenders.values()),
        )
    return PatchComparison(report, timings, difference)
