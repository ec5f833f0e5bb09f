"""Finds the layers of a model that can be patched, and swaps their classes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from mbaops.fusion.eligibility import PREPARED
from mbaops.patching.base import Patch, Unsuitable, patched_class
from mbaops.patching.carafe import PatchedCARAFE, PatchedCARAFEPack
from mbaops.patching.containers import PLAN, PatchedNormAct, PatchedSequential, PatchedTimmBlock
from mbaops.patching.convolution import PatchedConv2d, PatchedSameConv2d
from mbaops.patching.linear import PatchedLinear
from mbaops.patching.pooling import PatchedGlobalPool, PatchedImagePooling
from mbaops.patching.report import PatchReport
from mbaops.patching.resize import PatchedUpsample
from mbaops.patching.smp import PatchedDeepLabDecoder, PatchedMBConv, PatchedMerge

_PATCHES: tuple[Any, ...] = (
    PatchedSameConv2d,
    PatchedConv2d,
    PatchedLinear,
    PatchedUpsample,
    PatchedGlobalPool,
    PatchedImagePooling,
    PatchedNormAct,
    PatchedSequential,
    PatchedTimmBlock,
    PatchedMBConv,
    PatchedMerge,
    PatchedDeepLabDecoder,
    PatchedCARAFE,
    PatchedCARAFEPack,
)


def patch(model: nn.Module) -> PatchReport:
    """Makes the layers of `model` that the kernels can run use them, in place.

    Every layer stays the same object, with its parameters, state-dict keys, attributes and hooks.
    One whose result cannot be shown to stay the same is left alone. Print the report to see which.
    """
    _require_module(model)
    report = PatchReport()
    _patch_tree("", model, report, set())
    return report


def unpatch(model: nn.Module) -> nn.Module:
    """Undoes `patch` in place, so that the model runs and unpickles without mbaops. Returns it."""
    _require_module(model)
    for module in model.modules():
        _unpatch_layer(module)
    return model


@contextmanager
def patched(model: nn.Module) -> Iterator[PatchReport]:
    """Patches `model` for the length of a `with` block. What was patched before it stays so."""
    _require_module(model)
    before = {module for module in model.modules() if isinstance(module, Patch)}
    try:
        yield patch(model)
    finally:
        for module in model.modules():
            if isinstance(module, Patch) and module not in before:
                _unpatch_layer(module)


def _unpatch_layer(module: nn.Module) -> None:
    cls = type(module)
    for name in (PLAN, PREPARED):
        vars(module).pop(name, None)
    if "unpatched_class" in vars(cls):
        module.__class__ = vars(cls)["unpatched_class"]
    elif issubclass(cls, Patch):
        # Parametrising a patched layer has put one more generated class on top.
        bases = tuple(getattr(base, "unpatched_class", base) for base in cls.__bases__)
        module.__class__ = type(cls.__name__, bases, dict(vars(cls)))


def is_ours(module: nn.Module) -> bool:
    return type(module).__module__.startswith(("mbaops.nn.", "mbaops.models."))


def _patch_tree(name: str, module: nn.Module, report: PatchReport, seen: set[nn.Module]) -> None:
    """Children come first, since what a container can fuse depends on them."""
    seen.add(module)
    # Our own modules fuse their layers themselves; a trunk or an adapted module is foreign.
    ours = is_ours(module)
    for child_name, child in module.named_children():
        if child not in seen and (not ours or child_name in ("backbone", "module")):
            _patch_tree(f"{name}.{child_name}" if name else child_name, child, report, seen)
    if ours or isinstance(module, Patch):
        report.skipped[name] = "an mbaops module" if ours else "already patched"
        return
    for candidate in _PATCHES:
        try:
            description = candidate.match(module)
        except Unsuitable as reason:
            report.skipped[name] = str(reason)
            return
        if description is not None:
            module.__class__ = patched_class(candidate, type(module))  # type: ignore[arg-type]
            report.replaced[name] = description
            return


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
