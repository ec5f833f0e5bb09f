"""Inference-only copies of modules, with their norms folded and their weights prepared."""

import torch
from torch import nn

from mbaops._compat import children_of, is_hooked
from mbaops.fusion.eligibility import PREPARED, is_sequence, is_unmodified
from mbaops.fusion.fold import fold_norms
from mbaops.ops.prepared import Prepared
from mbaops.patching.containers import PatchedTimmBlock, is_timm_extractor
from mbaops.patching.swap import is_ours, patch
from mbaops.selection.tuning import copy_module


def freeze(module: nn.Module) -> nn.Module:
    """Returns a copy of `module` that gives its evaluation results faster and cannot be trained.

    A module with a method `frozen()` is replaced by what that returns. The copy is patched, and
    its layers keep their weights in the order that the kernels read. A BatchNorm is folded into
    the convolution before it wherever no other code can read that convolution's own result.
    `module` itself is left as it is.
    """
    with torch.inference_mode(False), torch.no_grad():
        frozen = _call_frozen_methods(copy_module(module).eval()).eval()
        patch(frozen)
        exposed = _exposed(frozen)
        # Children come first, so that a parent folds into convolutions that are final.
        for part in reversed(list(frozen.modules())):
            if part not in exposed:
                _fold(part)
    for part in frozen.modules():
        if isinstance(part, (nn.Conv2d, nn.Linear)) or is_ours(part):
            setattr(part, PREPARED, Prepared())
    return frozen.eval().requires_grad_(False)


def _call_frozen_methods(module: nn.Module) -> nn.Module:
    frozen = getattr(module, "frozen", None)
    if callable(frozen) and not any(is_hooked(part) for part in (module, *module.children())):
        module = frozen()
    for name, child in list(children_of(module).items()):
        if child is not None and (replacement := _call_frozen_methods(child)) is not child:
            setattr(module, name, replacement)
    return module


def _exposed(root: nn.Module) -> set[nn.Module]:
    """The modules that unknown code can reach into, and so call their children one by one.

    A perceptual loss, for example, reads a convolution of a sequence before its norm.
    """
    exposed: set[nn.Module] = set()
    for module in root.modules():
        plan = module.plan() if isinstance(module, PatchedTimmBlock) else None
        has_no_code = type(module) in (nn.ModuleList, nn.ModuleDict)
        if is_hooked(module) or not (plan or has_no_code or is_ours(module) or is_sequence(module)):
            exposed.update(module.modules())
        elif plan:
            exposed.update(module.get_submodule(".".join(path)) for path in plan.outline if path)
    return exposed


def _fold(module: nn.Module) -> None:
    if is_ours(module) and callable(fold := getattr(module, "fold", None)):
        fold()
    elif is_sequence(module):
        fold_norms(module, list(children_of(module)))
    elif isinstance(module, PatchedTimmBlock) and (plan := module.plan()):
        for names in plan.runs_of_names():
            fold_norms(module, names)
    if is_timm_extractor(module):
        for conv in module.modules():
            if is_unmodified(conv, nn.Conv2d):
                conv.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
