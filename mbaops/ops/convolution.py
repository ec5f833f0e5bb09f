"""What dense and depthwise convolutions share: a choice for each pass, and autograd.

A forward candidate takes ``(x, weight, geometry, epilogue, residual, prepared)``. A backward one
takes ``(grad, x, weight, geometry, wanted)`` and gives the gradients of x, the weight and the bias.
Neither needs autograd.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mbaops import _compat
from mbaops.ops import dispatch
from mbaops.ops.autograd import differentiable, differentiable_in_float32
from mbaops.ops.dispatch import EPILOGUE
from mbaops.ops.layout import in_layout_of, is_nhwc
from mbaops.ops.norm_act import finish
from mbaops.ops.prepared import Prepared, autocast_weight
from mbaops.reference.epilogue import NO_EPILOGUE, Epilogue, with_bias
from mbaops.reference.geometry import ConvGeometry
from mbaops.selection.backend import backend_of, on_cpu
from mbaops.selection.choice import Candidate, Choice, Run
from mbaops.selection.problem import Problem
from mbaops.selection.sample import Draw

Gradients = Sequence[Tensor | None]


def _conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: ConvGeometry) -> Tensor:
    groups = int(x.shape[1]) // max(int(weight.shape[1]), 1)
    bias = bias if bias is None else bias.to(x.dtype)
    return torch.conv2d(
        x, weight, bias, geometry.stride, geometry.padding, geometry.dilation, groups
    )


def stock_forward(
    x: Tensor,
    weight: Tensor,
    geometry: ConvGeometry,
    epilogue: Epilogue,
    residual: Tensor | None = None,
    prepared: Prepared | None = None,
) -> Tensor:
    bias, rest = epilogue.split_bias()
    # cuDNN leaves the bias to a pass of its own, so on a GPU it joins the rest of the epilogue.
    joins = bias is not None and (rest.activation or residual is not None or bias.dtype != x.dtype)
    if joins and backend_of(x) and not on_cpu(x) and not dispatch.needs_grad(x, weight, bias):
        bias, rest = None, epilogue
    return finish(_conv2d(x, weight, bias, geometry), rest, residual)


def grouped(
    x: Tensor,
    weight: Tensor,
    geometry: ConvGeometry,
    epilogue: Epilogue,
    residual: Tensor | None,
    prepared: Prepared | None,
) -> Tensor:
    """A convolution that is neither dense nor depthwise, which stock runs, and its epilogue."""
    weight = autocast_weight(prepared, weight) if prepared else weight
    return stock_forward(dispatch.autocast(x)[0], weight, geometry, epilogue, residual)


def stock_backward(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: ConvGeometry, wanted: Sequence[bool]
) -> Gradients:
    settings = geometry.stride, geometry.padding, geometry.dilation, False, (0, 0)
    groups = x.shape[1] // weight.shape[1]
    backward = torch.ops.aten.convolution_backward.default
    return backward(grad, x, weight, weight.shape[:1], *settings, groups, list(wanted))


def _breaks_onednn(p: Problem) -> Any:
    """Whether oneDNN's weight gradient is known to corrupt memory on this problem."""
    if p.cuda or not p.nhwc:
        return False
    if p.operand[1] < p.channels:
        return p.half and p.geometry.dilation != (1, 1)
    return p.window == (1, 1) and p.geometry.stride != (1, 1) and p.channels < 16


def fake_forward(x: Tensor, weight: Tensor, geometry: Sequence[int], nhwc: bool) -> Tensor:
    size = ConvGeometry(*geometry).output_size(x.shape, weight.shape)
    return dispatch.new_map(x, (x.shape[0], weight.shape[0], *size), nhwc)


class Passes(NamedTuple):
    """The candidates for one convolution. Without ``backward``, nothing needs a gradient."""

    forward: Run
    backward: Run | None
    geometry: ConvGeometry

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        forward, backward, geometry = self
        if backward is None:
            return forward(x, weight, geometry, with_bias(bias), None, None)
        if forward is stock_forward and backward is stock_backward:
            return _conv2d(x, weight, bias, geometry)
        return _training(self, x, weight, bias)


def _forward(passes: Passes, x: Tensor, weight: Tensor, bias: Any) -> tuple[Tensor, Any]:
    out = passes.forward(x, weight, passes.geometry, with_bias(bias), None, None)
    return out, (x, weight, bias)


def _backward(passes: Any, wanted: Any, grad: Tensor, x: Tensor, weight: Tensor, _: Any) -> Any:
    return passes.backward(grad, x, weight, passes.geometry, wanted)


def _reference(passes: Passes, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
    return _conv2d(x, weight.to(x.dtype), bias, passes.geometry)


_training = differentiable("Convolution", _forward, _backward, _reference)
in_float32 = differentiable_in_float32("UpcastConvolution", _forward, _backward, _reference)


class Precision(Choice):
    """The choice between running a layer in a half type, as stock does, and upcasting it."""

    def __init__(self, op: str, in_half: Run, upcast: Run) -> None:
        super().__init__(op, in_half, upcast=Candidate(upcast, "gemm"))

    def pick_for(self, x: Tensor, weight: Tensor, **details: Any) -> Run | None:
        """None unless a layer with this weight would compute ``x`` in a half type."""
        if (dtype := dispatch.compute_dtype(x)).itemsize > 2:
            return None
        traits = ("float32_weight",) if weight.dtype == torch.float32 else ()
        training = dispatch.needs_grad(x, weight)
        return self.pick(x, training, dtype=dtype, operand=weight.shape, traits=traits, **details)


def _forward_sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    draw.gradients, outs = False, p.operand[0]
    epilogue = draw.epilogue(outs) if p.traits else with_bias(draw.vector(outs, wide=False))
    return draw.map(), draw.weight(*p.operand), p.geometry, epilogue, None, None


def _backward_sample(p: Problem, draw: Draw) -> tuple[Any, ...]:
    draw.gradients = False
    grad = draw.map(p.operand[0], p.out_size)
    return grad, draw.map(), draw.weight(*p.operand), p.geometry, (True, True, True)


class Convolution:
    """A kind of convolution, with the choices named ``op`` and ``op + "_backward"``.

    The candidates named in ``uncast`` take a float32 weight beside a map in a half type.
    """

    def __init__(
        self,
        op: str,
        forward: dict[str, Candidate],
        backward: dict[str, Candidate],
        uncast: Sequence[str] = (),
    ) -> None:
        self._uncast = [each[name].run for name in uncast for each in (forward, backward)]
        self.forward_choice = Choice(op, stock_forward, _forward_sample, **forward)
        self.backward_choice = Choice(
            f"{op}_backward", stock_backward, _backward_sample, **backward
        )
        self.backward_choice.candidates["stock"] = Candidate(
            stock_backward, supports=lambda p: not _breaks_onednn(p)
        )
        # A graph that is compiled for any size calls these two ops, which choose as they run.
        # Tracing the rules would compile the graph again at each of their thresholds.
        self._choosing_forward = dispatch.define(
            f"choose_{op}(Tensor x, Tensor filter, int[] geometry, bool training, Tensor? residual,"
            f" {EPILOGUE}) -> Tensor",
            lambda x, weight, geometry, *_: fake_forward(x, weight, geometry, is_nhwc(x)),
            implementation=self._choose_forward,
        )
        self._choosing_backward = dispatch.define(
            f"choose_{op}_backward(Tensor grad, Tensor x, Tensor filter, int[] geometry,"
            " bool[] wanted) -> (Tensor, Tensor, Tensor)",
            lambda grad, x, weight, _, wanted: _fake_gradients(x, weight, wanted),
            implementation=self._choose_backward,
        )

    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        geometry: ConvGeometry,
        epilogue: Epilogue,
        residual: Tensor | None = None,
        prepared: Prepared | None = None,
    ) -> Tensor:
        """``epilogue(conv2d(x, weight), residual)``. The operands are checked, and x is cast."""
        training = torch.is_grad_enabled() and dispatch.needs_grad(
            x, weight, residual, *epilogue.tensors()
        )
        if not (training or epilogue.batch_statistics):
            forward = self.pick_forward(x, weight, geometry, epilogue, False)
            if weight.dtype != x.dtype:
                weight = self._weight_for([forward], weight, prepared)
            return forward(x, weight, geometry, epilogue, residual, prepared)
        (bias, rest), passes = epilogue.split_bias(), self.passes(x, weight, geometry, training)
        if weight.dtype != x.dtype:
            weight = self._weight_for([run for run in passes[:2] if run], weight, prepared)
        return finish(passes.run(x, weight, bias), rest, residual)

    def _weight_for(self, runs: list[Run], weight: Tensor, prepared: Prepared | None) -> Tensor:
        """The weight as these candidates need it under autocast."""
        if weight.dtype == torch.float32 and all([run in self._uncast for run in runs]):
            return weight
        if prepared is None and all([run in (stock_forward, stock_backward) for run in runs]):
            return weight  # autocast will cast it, and does so only once in its block
        return autocast_weight(prepared, weight)

    def passes(self, x: Tensor, weight: Tensor, geometry: ConvGeometry, training: bool) -> Passes:
        forward = self.pick_forward(x, weight, geometry, NO_EPILOGUE, training)
        return Passes(
            forward, self.pick_backward(x, weight, geometry) if training else None, geometry
        )

    def pick_forward(
        self, x: Tensor, weight: Tensor, geometry: ConvGeometry, epilogue: Epilogue, training: bool
    ) -> Run:
        if _chooses_as_it_runs(x):
            return lambda x, weight, geometry, epilogue, residual, _: self._choosing_forward(
                x, weight, geometry, training, residual, *epilogue.kernel_arguments()
            )
        traits = ("epilogue",) if epilogue.activation or epilogue.has_norm() else ()
        return self.forward_choice.pick(
            x,
            training,
            operand=weight.shape,
            weight_nhwc=is_nhwc(weight),
            geometry=geometry,
            traits=traits,
        )

    def pick_backward(self, x: Tensor, weight: Tensor, geometry: ConvGeometry) -> Run:
        if _chooses_as_it_runs(x):
            return lambda *arguments: self._choosing_backward(*arguments)
        return self.backward_choice.pick(
            x, True, operand=weight.shape, weight_nhwc=is_nhwc(weight), geometry=geometry
        )

    def _choose_forward(
        self, x: Tensor, weight: Tensor, settings: Any, training: bool, residual: Any, *fields: Any
    ) -> Tensor:
        geometry, epilogue = ConvGeometry(*settings), Epilogue(*fields)
        forward = self.pick_forward(x, weight, geometry, epilogue, training)
        return in_layout_of(x, forward(x, weight, geometry, epilogue, residual, None))

    def _choose_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, settings: Any, wanted: Sequence[bool]
    ) -> Gradients:
        geometry = ConvGeometry(*settings)
        grads = self.pick_backward(x, weight, geometry)(grad, x, weight, geometry, wanted)
        found = zip(grads, (x, weight, weight), wanted, strict=True)
        return tuple(in_layout_of(like, g) if want else x.new_empty(0) for g, like, want in found)


def _chooses_as_it_runs(x: Tensor) -> bool:
    # The rules for a GPU do not depend on the size.
    return torch.compiler.is_compiling() and on_cpu(x) and _compat.has_symbolic_size(x)


def _fake_gradients(x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> Gradients:
    want_x, want_weight, want_bias = wanted
    return (
        dispatch.new_map(x, x.shape, is_nhwc(x), want_x),
        dispatch.new_map(x, weight.shape, is_nhwc(weight), want_weight),
        dispatch.new_map(x, weight.shape[:1], False, want_bias),
    )
