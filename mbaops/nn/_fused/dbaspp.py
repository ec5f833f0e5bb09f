"""DB-ASPP in the layout that suits the map's size, and with any 1x1 convolution that follows it.

That convolution reads the maps without concatenating them, and the pooled grids before they are
resized.
"""

from typing import Any

from torch import Tensor, nn

from mbaops.fusion import run_after
from mbaops.fusion.eligibility import is_unmodified, is_unmodified_pointwise
from mbaops.nn import dbaspp as modules
from mbaops.nn.prelu_layers import ConvPReLU
from mbaops.ops import dispatch, narrow_conv, norm_act
from mbaops.ops.layout import in_layout_of, is_nhwc, to_nchw, to_nhwc
from mbaops.ops.narrow_fan import fan_out
from mbaops.ops.resize import resize
from mbaops.ops.resize_grids import sum_of_resized
from mbaops.reference.epilogue import NO_EPILOGUE
from mbaops.selection.choice import Candidate, Form


def _split(module: Any, conv: nn.Conv2d) -> tuple[Tensor, Tensor]:
    """The columns of the next convolution's weight that read the maps, and those for the grids."""
    branch = (module.out_channels - module.in_channels) // (len(module.rates) + len(module.bins))
    width = module.in_channels + len(module.rates) * branch
    return conv.weight[:, :width], conv.weight[:, width:]


def _finish(module: Any, x: Tensor, maps: list[Tensor], conv: Any, projected: Any = None) -> Tensor:
    """Adds the grids to the maps, or to ``projected``, which is the convolution of the maps."""
    source, size = maps[0], x.shape[2:]
    grids = module.grids(source)
    if conv is None:
        resized = [resize(g, size) if is_nhwc(source) else sum_of_resized([g], size) for g in grids]
        # Under autocast the layers' results take the input's dtype, as in torch.cat.
        first = source if source.dtype == x.dtype else in_layout_of(source, x)
        parts = [first, *(part.to(x.dtype) for part in (*maps[1:], *resized))]
        return in_layout_of(x, norm_act.run(parts, NO_EPILOGUE))
    of_maps, of_grids = _split(module, conv)
    out = narrow_conv.run(maps, of_maps) if projected is None else projected
    if grids:
        weights = of_grids.split([grid.shape[1] for grid in grids], 1)
        scores = [
            narrow_conv.run([grid], weight) for grid, weight in zip(grids, weights, strict=True)
        ]
        out = out + sum_of_resized(scores, size)
    return in_layout_of(x, out)


def _fanning_out(module: Any, x: Tensor, conv: Any) -> Tensor:
    """A 1x1 of a concatenation is a sum of 1x1s of its parts. So as each map is made, one kernel
    adds its term to the sum of every later layer, and one kernel gives its whole gradient."""
    unread = [layer.reduce.conv.weight for layer in module.layers]
    unread += [] if conv is None else [_split(module, conv)[0]]
    maps: list[Tensor] = []
    sums: list[Tensor] = []
    (source,), start = dispatch.autocast(to_nchw(x)), 0
    for layer in [*module.layers, None]:
        # The readers that have columns for this map are the last ones.
        end = start + source.shape[1]
        shares, start = [weight[:, start:end] for weight in unread if weight.shape[1] > start], end
        if shares:
            source, *added = fan_out(source, shares, sums[-len(shares) :])
            sums = sums[: -len(shares)] + added
        maps.append(source)
        if layer is not None:
            reduce, total, sums, unread = layer.reduce, sums[0], sums[1:], unread[1:]
            reduced = run_after(reduce.conv, total, reduce.norm, reduce.act)
            source = layer.project(layer.depthwise(reduced))
    return _finish(module, x, maps, conv, *sums)


def _can_fan_out(layer: Any, x: Tensor) -> bool:
    return (
        is_unmodified(layer, modules.AtrousLayer)
        and is_unmodified(layer.reduce, ConvPReLU)
        and is_unmodified_pointwise(layer.reduce.conv)
        and layer.reduce.conv.weight.dtype in (x.dtype, dispatch.accumulator(x.dtype))
    )


_FORM = Form(
    "dbaspp",
    lambda module, x, conv: module.forward(x) if conv is None else module.project(x, conv),
    nchw=Candidate(lambda module, x, conv: _finish(module, x, module.maps(to_nchw(x)), conv)),
    nhwc=Candidate(lambda module, x, conv: _finish(module, x, module.maps(to_nhwc(x)), conv)),
    fan_out=Candidate(_fanning_out, "narrow_conv_forward", lambda p: "unmodified" in p.traits),
)


def dbaspp(module: Any, x: Tensor, conv: Any = None) -> Tensor | None:
    if conv is not None and not (
        is_unmodified(module, modules.DBASPP)
        and is_unmodified_pointwise(conv)
        and conv.bias is None
    ):
        return None
    training = dispatch.needs_grad(x)
    unmodified = training and all([_can_fan_out(layer, x) for layer in module.layers])
    chosen = _FORM.pick(
        x,
        training,
        out_channels=module.out_channels if conv is None else conv.out_channels,
        traits=("unmodified",) if unmodified else (),
    )
    return chosen(module, x, conv)
