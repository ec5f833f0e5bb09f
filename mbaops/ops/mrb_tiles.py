"""The CPU's kernel for a whole inverted residual block, of which the MRB is one kind."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from mbaops.ops import dispatch
from mbaops.ops.prepared import Prepared, packed
from mbaops.reference.epilogue import NO_EPILOGUE, Epilogue
from mbaops.reference.geometry import ConvGeometry

SAME_3X3 = ConvGeometry(1, 1, 1, 1)


class FusedConv(NamedTuple):
    """One of a block's convolutions."""

    weight: Any
    epilogue: Epilogue
    prepared: Prepared | None = None

    def with_packed(self) -> tuple[Any, Any]:
        """The weight, and its packed form if the layer is frozen."""
        return self.weight, packed(self.prepared, self.weight)


#: Stands for a convolution that a block does not have.
ABSENT = FusedConv(None, NO_EPILOGUE)


class Block(NamedTuple):
    """``project(gated(depthwise(expand(x))))``, where the gate is squeeze-and-excitation:

    ``gated(y) = y * sigmoid(excite(squeeze(mean(y))))``. Its two layers have no norm and no PReLU.
    """

    expand: FusedConv
    depthwise: FusedConv
    project: FusedConv
    geometry: ConvGeometry = SAME_3X3
    #: The rows and columns of padding that follow the map, beyond those of the geometry.
    extra: tuple[int, int] = (0, 0)
    squeeze: FusedConv = ABSENT
    excite: FusedConv = ABSENT
    #: Whether the sigmoid is a Hardsigmoid.
    hard_gate: bool = False

    def fits_kernel(self) -> bool:
        g, window = self.geometry, self.depthwise.weight.shape[2:]
        axes = zip(window, g.stride, g.padding, g.dilation, self.extra, strict=True)
        return all(
            [
                size in (3, 5)
                and (stride == 1 or (stride, dilation) == (2, 1))
                and 0 <= padding <= padding + extra <= size // 2 * dilation
                for size, stride, padding, dilation, extra in axes
            ]
        )


def _fake(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _, w_depthwise, w_project, geometry, bottom, right, want_hidden, *_ = rest
    batch, channels, height, width = x.shape
    padded = batch, channels, height + bottom, width + right
    size = ConvGeometry(*geometry).output_size(padded, w_depthwise.shape)
    return (
        dispatch.new_map(x, (batch, w_project.shape[0], *size), True),
        dispatch.new_map(x, (batch, w_depthwise.shape[0], height, width), True, want_hidden),
    )


def _flops(x: Any, w_expand: Any, w_depthwise: Any, *rest: Any, out_shape: Any) -> int:
    (batch, outs, height, width), (hidden, _, rows, columns) = out_shape[0], w_depthwise
    expansion = x[1] * x[2] * x[3] if w_expand else 0
    gate = 2 * rest[-8][0] if rest[-8] else 0
    return 2 * batch * hidden * (expansion + gate + height * width * (rows * columns + outs))


def _define(name: str) -> Callable[..., Any]:
    epilogues = [dispatch.epilogue_schema(f"{layer}_") for layer in Block._fields[:3]]
    kernel = dispatch.define(
        f"{name}(Tensor x, Tensor? w_expand, Tensor w_depthwise, Tensor w_project, int[] geometry,"
        " int bottom, int right, bool want_hidden, Tensor? residual, Tensor? packed_expand,"
        f" Tensor? packed_project, {', '.join(epilogues)}, Tensor? w_squeeze,"
        " Tensor? packed_squeeze, Tensor? b_squeeze, int squeeze_activation, Tensor? w_excite,"
        " Tensor? packed_excite, Tensor? b_excite, bool hard_gate) -> (Tensor, Tensor)",
        _fake,
        _flops,
    )

    def run(x: Tensor, block: Block, residual: Tensor | None, want_hidden: bool = False) -> Any:
        expand, depthwise, project, geometry, extra, squeeze, excite, hard_gate = block
        return kernel(
            *(x, expand.weight, depthwise.weight, project.weight, geometry, *extra),
            *(want_hidden, residual, expand.with_packed()[1], project.with_packed()[1]),
            *[field for layer in block[:3] for field in layer.epilogue.kernel_arguments()],
            *(*squeeze.with_packed(), squeeze.epilogue.bias, squeeze.epilogue.activation),
            *(*excite.with_packed(), excite.epilogue.bias, hard_gate),
        )

    return run


#: By its raw op, each ``run(x, block, residual, want_hidden)``. It takes float32 and has no
#: autograd. It gives the NHWC output, and if asked the expanded map before its activation.
KERNELS = {name: _define(name) for name in ("mrb_forward", "mrb_paired_forward")}
