"""Inference-only copies of modules, with their norms folded and their weights prepared."""

import inspect
from collections import Counter
from typing import Any

import torch
from torch import fx, nn

from mbaops._compat import children_of, copy_module, is_hooked
from mbaops.fusion.eligibility import PREPARED, is_sequence, is_unmodified, stock_type
from mbaops.fusion.fold import fold_norms
from mbaops.fusion.tracing import record_calls
from mbaops.ops.prepared import Prepared
from mbaops.patching.autocast import CAST_LAYERS, KeepsCastWeight
from mbaops.patching.base import patched_class
from mbaops.patching.containers import is_timm_extractor
from mbaops.patching.replay import replay_calls
from mbaops.patching.swap import is_ours, patch

_ANY_ARGUMENTS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def freeze(module: nn.Module) -> nn.Module:
    """Returns a copy of `module` that gives its evaluation results faster and cannot be trained.

    A module with a method `frozen()` is replaced by what that returns. The copy is patched, and
    its layers keep their weights in the order that the kernels read. A BatchNorm is folded into
    the convolution before it wherever no other code can read that convolution's own result.
    On the CPU, a network of known layers replays its kernel calls from the third call of a shape.
    `module` itself is left as it is.
    """
    with torch.inference_mode(False), torch.no_grad():
        frozen = _call_frozen_methods(copy_module(module).eval()).eval()
        patch(frozen)
        calls = {part: _known_calls(part) for part in frozen.modules()}
        exposed = _exposed(calls)
        # Children come first, so that a parent folds into convolutions that are final.
        for part in reversed(calls):
            if part not in exposed:
                _fold(part, calls[part] or [])
    for part in frozen.modules():
        if isinstance(part, CAST_LAYERS) or is_ours(part):
            setattr(part, PREPARED, Prepared())
        if KeepsCastWeight.match(part):
            part.__class__ = patched_class(KeepsCastWeight, type(part))  # type: ignore[arg-type]
    replay_calls(frozen)
    return frozen.eval().requires_grad_(False)


def _call_frozen_methods(module: nn.Module) -> nn.Module:
    frozen = getattr(module, "frozen", None)
    if callable(frozen) and not any(is_hooked(part) for part in (module, *module.children())):
        module = frozen()
    for name, child in list(children_of(module).items()):
        if child is not None and (replacement := _call_frozen_methods(child)) is not child:
            setattr(module, name, replacement)
    return module


def _is_timms(module: nn.Module) -> bool:
    return stock_type(module).__module__.startswith("timm.")


def _has_other_uses(module: nn.Module) -> bool:
    """Whether the module might do more than one trace of its ``forward`` shows."""
    cls: Any = stock_type(module)
    if _is_timms(module):
        return hasattr(cls, "forward_features") and not is_timm_extractor(module)
    if not inspect.isfunction(forward := inspect.unwrap(cls.forward)):
        return True
    code = forward.__code__
    has_methods = any(not (name.startswith("__") or hasattr(nn.Module, name)) for name in dir(cls))
    has_options = forward.__defaults__ or forward.__kwdefaults__ or code.co_flags & _ANY_ARGUMENTS
    has_switches = any(type(v) is bool for name, v in vars(module).items() if name != "training")
    # A traced value is no tensor, so a test of its type takes the other branch.
    tests_types = {"isinstance", "is_tensor", "type", "hasattr"} & set(code.co_names)
    return bool(has_methods or has_options or has_switches or tests_types)


def _known_calls(module: nn.Module) -> list[fx.Node] | None:
    """The calls that other libraries' code makes of submodules, or None if they are not known."""
    if is_hooked(module) or isinstance(module, torch.jit.ScriptModule):
        return None
    has_no_code = type(module) in (nn.ModuleList, nn.ModuleDict) or not children_of(module)
    if has_no_code or is_ours(module) or is_sequence(module):
        return []
    if _has_other_uses(module):
        return None
    graph = record_calls(module, training=False)
    return None if graph is None else [node for node in graph.nodes if node.op == "call_module"]


def _exposed(calls: dict[nn.Module, list[fx.Node] | None]) -> set[nn.Module]:
    """The modules that other code reaches into, or might, and so calls their children one by one.

    A perceptual loss, for example, reads a convolution of a sequence before its norm.
    """
    exposed: set[nn.Module] = set()
    for module, nodes in calls.items():
        if nodes is None:
            exposed.update(module.modules())
        for path in (str(node.target).split(".") for node in nodes or ()):
            exposed.update(module.get_submodule(".".join(path[:i])) for i in range(1, len(path)))
    return exposed


def _fold(module: nn.Module, calls: list[fx.Node]) -> None:
    if is_ours(module) and callable(fold := getattr(module, "fold", None)):
        fold()
    elif is_sequence(module):
        fold_norms(module, list(children_of(module)))
    elif _is_timms(module):
        counts = Counter(node.target for node in calls)
        once = [node for node in calls if counts[node.target] == 1]
        for node in once:
            if len(node.users) == 1 and (reader := next(iter(node.users))) in once:
                fold_norms(module, [str(node.target), str(reader.target)])
    if is_timm_extractor(module):
        for conv in module.modules():
            if is_unmodified(conv, nn.Conv2d):
                conv.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
