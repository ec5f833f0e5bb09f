"""DB-ASPP in the layout that suits the map's size, and with any 1x1 convolution that follows it.

That convolution reads the maps without concatenating them, and the pooled grids before they are
resized.
"""

from typing import Any

from torch import Tensor, nn

from mbaops._compat import children_of, parameters_of
from mbaops.fusion import run_after
from mbaops.fusion.eligibility import is_unmodified, is_unmodified_pointwise, prepared_of, takes
from mbaops.nn import dbaspp as modules
from mbaops.nn.prelu_layers import ConvPReLU
from mbaops.ops import dispatch, narrow_conv
from mbaops.ops.grid_layers import grid_layers
from mbaops.ops.join_grids import join_grids
from mbaops.ops.layout import in_layout_of, to_nchw, to_nhwc
from mbaops.ops.narrow_fan import fan_out
from mbaops.ops.prepared import derived
from mbaops.ops.pyramid_max_pool import pyramid_max_pool
from mbaops.ops.tf32 import uses_tf32
from mbaops.selection.backend import on_cpu
from mbaops.selection.choice import Candidate, Form


def _branch_width(module: Any) -> int:
    return (module.out_channels - module.in_channels) // (len(module.rates) + len(module.bins))


def _columns(module: Any, weight: Tensor, first: int) -> list[Tensor]:
    """Splits a 1x1's weight into its first columns and then those of each branch."""
    width = _branch_width(module)
    widths = [first] + [width] * ((weight.shape[1] - first) // width)
    return list(weight.split(widths, 1)) if len(widths) > 1 else [weight]


def _pool_parameters(module: Any, x: Tensor) -> list[Tensor] | None:
    """The grids' weights, biases and slopes. None unless their layers are exactly that."""
    found, width = [], _branch_width(module)
    for pool in children_of(module.pools).values():
        if not (is_unmodified(pool, ConvPReLU) and pool.norm is None):
            return None
        conv, act = pool.conv, pool.act
        if not (is_unmodified_pointwise(conv) and is_unmodified(act, nn.PReLU)):
            return None
        (weight, bias), slope = parameters_of(conv), act.weight
        if bias is None or weight.shape[:2] != (width, x.shape[1]) or slope.shape != (width,):
            return None
        if not (takes(weight, x) and weight.dtype == bias.dtype == slope.dtype):
            return None
        found.append((weight, bias, slope))
    if not found or len(found) != len(module.bins):
        return None
    return [layer[i] for i in range(3) for layer in found]


def _grids(module: Any, x: Tensor) -> list[Tensor]:
    if (parameters := _pool_parameters(module, x)) is None:
        return module.grids(x)
    return grid_layers(pyramid_max_pool(x, module.bins), parameters)


def _concatenate(module: Any, x: Tensor, maps: list[Tensor]) -> Tensor:
    source = maps[0]
    # Under autocast the layers' results take the input's dtype, as in torch.cat.
    first = source if source.dtype == x.dtype else in_layout_of(source, x)
    return in_layout_of(x, join_grids([first, *maps[1:]], _grids(module, source)))


def _add_grids(module: Any, source: Tensor, projected: Tensor, weights: list[Tensor]) -> Tensor:
    """Adds the next convolution of the grids, whose ``weights`` these are, to that of the maps."""
    if not weights:
        return projected
    return join_grids([projected], grid_layers(_grids(module, source), weights), summed=True)


def _in_turn(module: Any, x: Tensor, source: Tensor, conv: Any) -> Tensor:
    maps = module.maps(source)
    if conv is None:
        return _concatenate(module, x, maps)
    weight, width = conv.weight, module.in_channels + len(module.rates) * _branch_width(module)
    of_maps, *of_grids = derived(
        prepared_of(conv),
        f"columns after {width}",
        lambda: [columns.contiguous() for columns in _columns(module, weight, width)],
        weight,
    )
    return in_layout_of(x, _add_grids(module, source, narrow_conv.run(maps, of_maps), of_grids))


def _fanning_out(module: Any, x: Tensor, conv: Any) -> Tensor:
    """A 1x1 of a concatenation is a sum of 1x1s of its parts. So as each map is made, one kernel
    adds its term to the sum of every later layer, and one kernel gives its whole gradient."""
    readers = [layer.reduce.conv for layer in module.layers] + ([] if conv is None else [conv])
    columns = [_columns(module, reader.weight, module.in_channels) for reader in readers]
    maps: list[Tensor] = []
    sums: list[Tensor] = []
    (source,) = dispatch.autocast(to_nchw(x))
    for i, layer in enumerate([*module.layers, None]):
        # The readers that have columns for this map are the last ones.
        if shares := [weights[i] for weights in columns if len(weights) > i]:
            source, *added = fan_out(source, shares, sums[-len(shares) :])
            sums = sums[: -len(shares)] + added
        maps.append(source)
        if layer is not None:
            reduce, total, sums = layer.reduce, sums[0], sums[1:]
            reduced = run_after(reduce.conv, total, reduce.norm, reduce.act)
            source = layer.project(layer.depthwise(reduced))
    if conv is None:
        return _concatenate(module, x, maps)
    of_grids = [weight.contiguous() for weight in columns[-1][len(maps) :]]
    return in_layout_of(x, _add_grids(module, maps[0], sums[0], of_grids))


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
    nchw=Candidate(lambda module, x, conv: _in_turn(module, x, to_nchw(x), conv)),
    nhwc=Candidate(lambda module, x, conv: _in_turn(module, x, to_nhwc(x), conv)),
    fan_out=Candidate(_fanning_out, "", lambda p: "unmodified" in p.traits),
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
        dtype=x.dtype if on_cpu(x) else dispatch.compute_dtype(x),
        out_channels=module.out_channels if conv is None else conv.out_channels,
        traits=("unmodified",) * unmodified + ("tf32",) * uses_tf32(x),
    )
    return chosen(module, x, conv)
