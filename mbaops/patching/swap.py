"""Finds the layers of a model that can be patched, and swaps their classes."""

from collections.abc import Iterator

from torch import nn

from mbaops.patching.base import Patch, Unsuitable, patched_class
from mbaops.patching.carafe import PatchedCARAFE, PatchedCARAFEPack
from mbaops.patching.containers import PatchedNormAct, PatchedSequential, PatchedTimmBlock
from mbaops.patching.convolution import PatchedConv2d
from mbaops.patching.linear import PatchedLinear
from mbaops.patching.report import PatchReport

_PATCHES: tuple[type[Patch], ...] = (
    PatchedConv2d,
    PatchedLinear,
    PatchedNormAct,
    PatchedSequential,
    PatchedTimmBlock,
    PatchedCARAFE,
    PatchedCARAFEPack,
)


def patch(model: nn.Module) -> PatchReport:
    """Makes the layers of `model` that the kernels can run use them, in place.

    Every layer stays the same object, with its parameters, state-dict keys, attributes and hooks.
    One whose result cannot be shown to stay the same is left alone. Print the report to see which.
    """
    report = PatchReport()
    for name, module in _children_first(model):
        try:
            description = _patch_layer(module)
        except Unsuitable as reason:
            report.skipped[name] = str(reason)
        else:
            if description is not None:
                report.replaced[name] = description
    return report


def unpatch(model: nn.Module) -> nn.Module:
    """Undoes `patch` in place, so that the model runs and unpickles without mbaops. Returns it."""
    for _, module in _children_first(model):
        if not isinstance(module, Patch):
            continue
        cls = type(module)
        if "unpatched_class" in vars(cls):
            module.__class__ = module.unpatched_class
        else:
            # Parametrising a patched layer has put one more generated class on top.
            bases = tuple(getattr(base, "unpatched_class", base) for base in cls.__bases__)
            module.__class__ = type(cls.__name__, bases, dict(vars(cls)))
    return model


def _patch_layer(module: nn.Module) -> str | None:
    if isinstance(module, Patch):
        raise Unsuitable("already patched")
    for candidate in _PATCHES:
        description = candidate.match(module)
        if description is not None:
            module.__class__ = patched_class(candidate, type(module))
            return description
    return None


def _children_first(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, after its children: what a container can fuse depends on them."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    seen = {model}

    def visit(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        for child_name, child in module.named_children():
            if child not in seen:
                seen.add(child)
                yield from visit(f"{name}.{child_name}" if name else child_name, child)
        yield name, module

    return visit("", model)
