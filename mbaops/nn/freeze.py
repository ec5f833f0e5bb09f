"""Inference-only copies of modules: norms folded, activations and residuals fused."""

import copy
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn

from mbaops.nn.dense_conv import DenseConv2d, FrozenConv2d, is_dense
from mbaops.nn.depthwise import DepthwiseConv2d
from mbaops.nn.plain import is_observed, is_plain, stock_type

_BATCH_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm)


def freeze(module: nn.Module) -> nn.Module:
    """Returns a copy of `module` that gives its evaluation results faster and cannot be trained.

    A module with a method `frozen()` is replaced by what that returns. In an `nn.Sequential` and
    in a timm feature extractor, each BatchNorm is folded into the convolution before it.
    `module` itself is left as it is.
    """
    with torch.no_grad():
        return _freeze(copy.deepcopy(module).eval()).eval().requires_grad_(False)


def is_fixed_norm(norm: nn.Module | None) -> bool:
    """Whether `norm` is a BatchNorm, and no more, that has running statistics."""
    return type(_after_norm(norm)) is nn.Identity


def can_fold(conv: nn.Module, norm: nn.Module | None) -> bool:
    """Whether `FrozenConv2d(fold_norm(conv, norm))` does all that the two layers do."""
    return _is_conv(conv) and is_dense(conv) and is_fixed_norm(norm)


def norm_as_affine(norm: nn.Module) -> tuple[Tensor, Tensor]:
    """The per-channel `scale` and `shift` that a BatchNorm applies in evaluation."""
    assert isinstance(norm, _BATCH_NORMS)
    assert norm.running_mean is not None and norm.running_var is not None
    dtype = torch.promote_types(norm.running_var.dtype, torch.float32)
    scale = torch.rsqrt(norm.running_var.to(dtype) + norm.eps)
    if norm.weight is not None:
        scale = scale * norm.weight
    shift = -norm.running_mean * scale
    return scale, shift if norm.bias is None else shift + norm.bias


def folded_parameters(conv: nn.Conv2d, norm: nn.Module) -> tuple[Tensor, Tensor]:
    """The weight and bias with which `conv` equals `norm(conv(x))` in evaluation."""
    scale, shift = norm_as_affine(norm)
    weight, bias = conv.weight, conv.bias
    if bias is not None:
        shift = shift + bias * scale
    return (weight * scale.view(-1, 1, 1, 1)).to(weight.dtype), shift.to(weight.dtype)


def fold_norm(conv: nn.Conv2d, norm: nn.Module) -> nn.Conv2d:
    """A copy of `conv` that equals `norm(conv(x))` in evaluation."""
    folded = copy.deepcopy(conv)
    folded.weight, folded.bias = map(nn.Parameter, folded_parameters(conv, norm))
    return folded


def fold_norms(parent: nn.Module, names: Iterable[str]) -> nn.Module:
    """Folds each norm into the convolution before it, among children that run in this order."""
    layers: dict[str, Any] = parent._modules
    for first, second in itertools.pairwise(names):
        conv, norm = layers[first], layers[second]
        if _is_conv(conv) and (rest := _after_norm(norm)) is not None:
            layers[first], layers[second] = fold_norm(conv, norm), rest
    return parent


def _freeze(module: nn.Module, taken_apart: bool = False) -> nn.Module:
    if taken_apart:
        pass  # its layers must each keep their own result
    elif callable(frozen := getattr(module, "frozen", None)):
        if not any(is_observed(part) for part in (module, *module.children())):
            module = frozen()
    elif type(module) is nn.Sequential:
        fold_norms(module, module._modules)
    elif _is_timm_extractor(module):
        module = _fuse_graph(module)
    opened = _sequences_taken_apart(module)
    for name, child in module._modules.items():
        if child is not None:
            module._modules[name] = _freeze(child, name in opened)
    return module


class _ShallowTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def _sequences_taken_apart(parent: nn.Module) -> set[str]:
    """The sequences with a norm that `parent` cannot be shown to call whole, and only whole.

    One that walks a sequence, as a perceptual loss does, may read a convolution before its norm.
    """
    names = {
        name
        for name, child in parent._modules.items()
        if isinstance(child, nn.Sequential) and any(isinstance(p, _BATCH_NORMS) for p in child)
    }
    if not names or stock_type(parent) in (nn.Sequential, nn.ModuleList, nn.ModuleDict):
        return set()
    # Tracing runs the user's code, which may leave state behind.
    twin = copy.deepcopy(parent, {id(tensor): tensor for tensor in parent.parameters()})
    try:
        nodes = _ShallowTracer().trace(twin).nodes
    except Exception:
        return names
    called = {str(node.target) for node in nodes if node.op == "call_module"}
    return (names - called) | (names & {path.split(".")[0] for path in called if "." in path})


def _is_conv(module: Any) -> bool:
    return is_plain(module, nn.Conv2d, DenseConv2d, DepthwiseConv2d) and (
        "weight" in module._parameters
    )


def _after_norm(norm: nn.Module | None) -> nn.Module | None:
    """What remains of `norm` once its statistics are folded away; None if they cannot be."""
    if not isinstance(norm, _BATCH_NORMS) or norm.running_var is None or is_observed(norm):
        return None
    if stock_type(norm) in _BATCH_NORMS:
        return nn.Identity()
    if stock_type(norm).__module__ == "timm.layers.norm_act":
        return norm.get_submodule("act")
    return None


def _is_timm_extractor(module: nn.Module) -> bool:
    features = getattr(module, "feature_info", None)
    return type(module).__module__.startswith("timm.") and hasattr(features, "channels")


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        """Only modules with a norm inside have anything to fold."""
        return isinstance(m, _BATCH_NORMS) or not any(
            isinstance(part, _BATCH_NORMS) for part in m.modules()
        )


def _fuse_graph(module: nn.Module) -> nn.Module:
    """Rewrites each chain conv, [norm], [sum], [ReLU] of a traceable module as one layer."""
    if any(is_observed(part) for part in module.modules()):
        return module
    try:
        traced = fx.GraphModule(module, _Tracer().trace(module))
    except (fx.proxy.TraceError, RuntimeError, TypeError):
        return module  # control flow that depends on the input: it stays as it is, and right
    nodes = list(traced.graph.nodes)
    for node in nodes:
        if type(_called(traced, node)) is nn.Identity:
            _bypass(node)
    for index, node in enumerate(list(traced.graph.nodes)):
        if _is_conv(_called(traced, node)):
            _fuse_chain(traced, node, f"fused_{index}")
    traced.delete_all_unused_submodules()
    traced.recompile()
    traced.feature_info = module.feature_info
    return traced


def _called(traced: fx.GraphModule, node: fx.Node | None) -> nn.Module | None:
    if node is None or node.op != "call_module":
        return None
    return traced.get_submodule(str(node.target))


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _bypass(node: fx.Node, source: fx.Node | None = None) -> None:
    node.replace_all_uses_with(source or node.all_input_nodes[0])
    node.graph.erase_node(node)


def _fuse_chain(traced: fx.GraphModule, node: fx.Node, name: str) -> None:
    conv = _called(traced, node)
    assert isinstance(conv, nn.Conv2d)
    user = _only_user(node)
    norm = _called(traced, user)
    if user is not None and norm is not None and (rest := _after_norm(norm)) is not None:
        conv = fold_norm(conv, norm)
        if type(rest) is nn.Identity:
            _bypass(user)
        else:
            user.target = f"{name}_activation"
            traced.add_submodule(user.target, rest)
    node.target = name
    if not is_dense(conv):
        traced.add_submodule(name, conv)
        return

    user = _only_user(node)
    if user is not None and user.target is operator.add and len(user.all_input_nodes) == 2:
        (residual,) = (term for term in user.all_input_nodes if term is not node)
        # The later of the two terms takes the sum, so that no node has to move.
        if residual < node:
            node.args = (*node.args, residual)
            _bypass(user, node)
            user = _only_user(node)
    relu = type(_called(traced, user)) is nn.ReLU
    if user is not None and relu:
        _bypass(user)
    traced.add_submodule(name, FrozenConv2d(conv, relu))
