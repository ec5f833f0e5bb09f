"""The overlap MobileNetV2 residual block (OMRB), which merges the branches of MBA-ASPP."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mbaops.ops import dense_conv, dispatch, norm_act
from mbaops.ops.autograd import differentiable, needs_reference
from mbaops.ops.checks import check_batch, check_map, check_operand
from mbaops.ops.dispatch import EPILOGUE
from mbaops.ops.layout import is_nhwc, to_nhwc
from mbaops.ops.mrb import CHOICE as MRB_CHOICE
from mbaops.ops.mrb import (
    FusedConv,
    autocast_layers,
    checked_layers,
    describe,
    fits_tensor_cores,
    needs_grad,
    on_tensor_cores,
    run_mrb,
    sample_layers,
)
from mbaops.reference.activation import NONE, RELU
from mbaops.reference.epilogue import NO_EPILOGUE, Epilogue, with_bias
from mbaops.reference.geometry import POINTWISE
from mbaops.reference.omrb import Paths
from mbaops.reference.omrb import omrb_paths as reference_paths
from mbaops.selection.backend import backend_of, on_cpu
from mbaops.selection.choice import Candidate, Choice, Run
from mbaops.selection.problem import Problem
from mbaops.selection.sample import Draw

_OP = "omrb"
# A GPU transposes an NCHW map in shared memory, which holds pixels of up to this size.
_MOST_TRANSPOSED_BYTES = 1024

_forward = dispatch.define(
    "omrb_forward(Tensor z, Tensor? seed, Tensor ln_weight, Tensor ln_bias, Tensor? offset,"
    f" {EPILOGUE}, float ln_eps, float dropout, bool nhwc) -> (Tensor, Tensor)",
    lambda z, *_: (dispatch.new_map(z, z.shape, True), dispatch.new_map(z, z.shape, True)),
)
_backward = dispatch.define(
    "omrb_backward(Tensor grad_normed, Tensor grad_vertical, Tensor z, Tensor? seed,"
    f" Tensor ln_weight, {EPILOGUE}, float ln_eps, float dropout, bool nhwc,"
    " bool batch_statistics) -> (Tensor, Tensor)",
    lambda _, __, z, *rest: (
        dispatch.new_map(z, z.shape, rest[-2]),
        z.new_empty(5, z.shape[1], dtype=dispatch.accumulator(z.dtype)),
    ),
)


def _paths_forward(options: Any, *inputs: Any) -> Any:
    settings, *numbers = options
    norm, *others = norm_act.unflatten(settings, inputs)
    return _forward(*others, *norm.kernel_arguments(), *numbers), inputs


def _paths_backward(options: Any, wanted: Any, grads: Any, *saved: Any) -> Any:
    settings, *numbers = options
    norm, z, seed, ln_weight, *_ = norm_act.unflatten(settings, saved)
    operands = z, seed, ln_weight, *norm.kernel_arguments()
    grad_z, table = _backward(*grads, *operands, *numbers, norm.batch_statistics)
    of_ln_weight, of_ln_bias, *of_norm, of_offset = table.unbind()
    return None, None, *of_norm, None, grad_z, None, of_ln_weight, of_ln_bias, of_offset


def _paths_reference(options: Any, *inputs: Any) -> Any:
    settings, ln_eps, dropout, _ = options
    norm, z, seed, ln_weight, ln_bias, offset = norm_act.unflatten(settings, inputs)
    norm = norm_act.with_statistics(norm, None, None)
    return reference_paths(z, Paths(norm, ln_weight, ln_bias, ln_eps, dropout, offset, seed))


_paths = differentiable("OmrbPaths", _paths_forward, _paths_backward, _paths_reference)


def _learned(paths: Paths) -> tuple[Tensor | None, ...]:
    return paths.norm.weight, paths.norm.bias, paths.ln_weight, paths.ln_bias, paths.offset


def _on_kernel(z: Tensor, paths: Paths) -> tuple[Tensor, Tensor]:
    norm, ln_weight, ln_bias, ln_eps, dropout, offset, seed = paths
    fits = z.shape[1] * z.dtype.itemsize <= _MOST_TRANSPOSED_BYTES
    nhwc = is_nhwc(z) or on_cpu(z) or not fits
    z = to_nhwc(z) if nhwc else z
    mean, variance, *affine = norm.tensors()
    if norm.batch_statistics:
        with torch.no_grad():
            mean, variance = norm_act.statistics(z, norm)
    elif mean is not None and variance is not None and dispatch.needs_grad(z, *_learned(paths)):
        # A later training step may move them before this one's backward pass.
        mean, variance = torch.stack([mean, variance]).unbind()
    if dropout and seed is None:
        # The seed stays on the device, so each replay of a CUDA graph draws a new one.
        seed = torch.randint(1 << 62, (1,), device=z.device)
    settings = Epilogue(eps=norm.eps, batch_statistics=norm.batch_statistics)
    options = settings, ln_eps, dropout, nhwc
    return _paths(options, mean, variance, *affine, z, seed, ln_weight, ln_bias, offset)


def _sample_paths(p: Problem, draw: Draw) -> Paths:
    channels = p.channels
    norm: Any = draw.epilogue(channels, NONE, "batch_statistics" in p.traits)
    # Every value stays far from the ReLU's kink: half of the channels above it, and half below.
    norm.weight.mul_(0.2)
    norm.bias[::2] += 3
    norm.bias[1::2] -= 3
    ln_weight, ln_bias, offset = (draw.vector(channels, mean) for mean in (1, 0, 0))
    if "dropout" not in p.traits:
        return Paths(norm, ln_weight, ln_bias, 1e-6, 0, offset)
    seed = torch.full((1,), 3**39, device=draw.device)
    return Paths(norm, ln_weight, ln_bias, 1e-6, 0.3, offset, seed)


def _traits(paths: Paths) -> tuple[str, ...]:
    traits = ("batch_statistics",) if paths.norm.batch_statistics else ()
    return (*traits, "dropout") if paths.dropout else traits


_PATHS = Choice(
    "omrb_paths",
    reference_paths,
    lambda p, draw: (draw.map(), _sample_paths(p, draw)),
    kernel=Candidate(_on_kernel, "omrb_forward"),
)


def omrb_paths(z: Tensor, paths: Paths) -> tuple[Tensor, Tensor]:
    """``layer_norm(z)`` over channels and ``dropout(relu(batch_norm(z)))``, in one pass over z."""
    training = dispatch.needs_grad(z, *_learned(paths))
    return _PATHS.pick(z, training, traits=_traits(paths))(z, paths)


def _in_two_steps(
    both_paths: Run, block: Run, z: Tensor, paths: Paths, layers: Any, nhwc: bool
) -> Tensor:
    normed, vertical = both_paths(z, paths)
    out = block(normed, layers, vertical, nhwc)
    if not nhwc and out.requires_grad and not (torch.compiler.is_compiling() or on_cpu(out)):
        # The MRB and the paths would otherwise each transpose the gradient.
        out.register_hook(lambda g: g if g is None or needs_reference(g) else to_nhwc(g))
    return out


def _with_last_bias(layers: Sequence[FusedConv], bias: Tensor | None) -> list[FusedConv]:
    *others, (weight, _, prepared) = layers
    return [*others, FusedConv(weight, with_bias(bias), prepared)]


def _stock(z: Tensor, paths: Paths, layers: Any, nhwc: bool) -> Tensor:
    normed, vertical = reference_paths(z, paths._replace(offset=None))
    layers = autocast_layers(z, _with_last_bias(layers, paths.offset))
    return MRB_CHOICE.stock(normed, layers, vertical, nhwc)


def _in_one_kernel(z: Tensor, paths: Paths, layers: Any, nhwc: bool) -> Tensor:
    shortcut = paths.norm._replace(activation=RELU).kernel_arguments()
    norms = paths.ln_weight, paths.ln_bias, paths.ln_eps, *shortcut
    return on_tensor_cores(z, _with_last_bias(layers, paths.offset), z, nhwc, norms)


def _sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    z, paths, layers = draw.map(), _sample_paths(p, draw), sample_layers(p, draw)
    # Stock is slow to make a seeded mask, so a timing with one would not be fair.
    paths = paths._replace(dropout=0, seed=None)
    return z, paths, _with_last_bias(layers, None), "to_nhwc" in p.traits


# All that follows the overlap convolution. The MRB's last bias comes as the paths' offset.
_CHOICE = Choice(
    _OP,
    _stock,
    _sample,
    tensor_cores=Candidate(
        _in_one_kernel,
        "mrb_mma_forward",
        lambda p: fits_tensor_cores(p) and not {"batch_statistics", "dropout"} & set(p.traits),
    ),
    parts=Candidate(partial(_in_two_steps, omrb_paths, run_mrb), "omrb_forward"),
    matmul=Candidate(
        partial(_in_two_steps, omrb_paths, MRB_CHOICE.candidates["matmul"].run),
        "omrb_forward",
        lambda p: p.cuda,
    ),
)


def run_omrb(
    x: Tensor, overlap: FusedConv | None, paths: Paths, layers: Sequence[FusedConv]
) -> Tensor:
    """``omrb`` without its checks. Without ``overlap``, x is that convolution's result."""
    nhwc, offset = is_nhwc(x), layers[2].epilogue.bias
    convs: Sequence[FusedConv] = [*([overlap] if overlap else []), *_with_last_bias(layers, None)]
    on_gpu = backend_of(x) and not on_cpu(x)
    if on_gpu:
        convs = autocast_layers(x, convs)  # the CPU may choose to compute in float32
    z, layers = x, convs[-3:]
    if overlap:
        weight, epilogue, prepared = convs[0]
        if on_gpu and not nhwc and is_nhwc(weight):
            weight = weight.flatten(1)[:, :, None, None]  # an NHWC weight would have x transposed
        z = dense_conv.run(x, weight, POINTWISE, epilogue, None, prepared)
    if offset is not None and offset.dtype.itemsize == 2:
        offset = offset.to(z.dtype)
    paths = paths._replace(offset=offset)
    details = describe(z, layers, nhwc, *_traits(paths))
    training = needs_grad(z, layers, *_learned(paths))
    return _CHOICE.pick(z, training, **details)(z, paths, layers, nhwc)


def omrb(
    x: Tensor,
    w_overlap: Tensor,
    bn_weight: Tensor,
    bn_bias: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    ln_weight: Tensor,
    ln_bias: Tensor,
    w_expand: Tensor,
    b_expand: Tensor | None,
    w_depthwise: Tensor,
    b_depthwise: Tensor | None,
    w_project: Tensor,
    b_project: Tensor | None,
    training: bool = False,
    momentum: float = 0.1,
    bn_eps: float = 1e-5,
    ln_eps: float = 1e-6,
    dropout: float = 0.0,
) -> Tensor:
    """With ``z = conv1x1(x)``: ``dropout(relu(batch_norm(z))) + mrb(layer_norm(z))``.

    Args:
        x: (N, in, H, W). The output, (N, C, H, W), keeps its memory format.
        w_overlap: (C, in, 1, 1).
        bn_weight, bn_bias, running_mean, running_var: (C,), as ``F.batch_norm`` takes them.
        ln_weight, ln_bias: (C,). LayerNorm acts on the channels of each pixel.
        w_expand, b_expand, w_depthwise, b_depthwise, w_project, b_project: as ``mrb`` takes them.
        training: whether to use batch statistics, update the running ones, and apply dropout.
        momentum: the step of that update.
        bn_eps, ln_eps: added to each norm's variance.
        dropout: the probability of dropping a value of the BatchNorm path.
    """
    x, w_overlap = dispatch.autocast(x, w_overlap)
    check_map(_OP, "x", x)
    check_operand(_OP, "w_overlap", w_overlap, ("C", x.shape[1], 1, 1), x)
    if not training and running_mean is None:
        raise ValueError(f"{_OP}: evaluation needs running_mean and running_var, got None")
    vectors: dict[str, Any] = {"ln_weight": ln_weight, "ln_bias": ln_bias}
    vectors |= {k: v for k, v in (("bn_weight", bn_weight), ("bn_bias", bn_bias)) if v is not None}
    if running_mean is not None or running_var is not None:
        vectors |= {"running_mean": running_mean, "running_var": running_var}
    for name, vector in vectors.items():
        check_operand(
            _OP, name, vector, w_overlap.shape[:1], x, (x.dtype, dispatch.accumulator(x.dtype))
        )
    if not 0 <= dropout <= 1:
        raise ValueError(f"{_OP}: dropout must be from 0 to 1, got {dropout}")
    if training:
        check_batch(_OP, x.shape)
    norm = Epilogue(running_mean, running_var, bn_weight, bn_bias, eps=bn_eps)._replace(
        batch_statistics=training, momentum=momentum
    )
    weights = w_expand, b_expand, w_depthwise, b_depthwise, w_project, b_project
    layers = checked_layers(x, w_overlap.shape[0], w_overlap.shape[0], weights)
    paths = Paths(norm, ln_weight, ln_bias, ln_eps, dropout if training else 0)
    return run_omrb(x, FusedConv(w_overlap, NO_EPILOGUE), paths, layers)
