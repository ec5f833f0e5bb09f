"""Pooling transformers whose embeddings are one convolution, and whose levels are one op.

Each LayerNorm also adds the bias of the layer before it, and keeps the dtype of its input.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from mbaops._compat import parameters_of
from mbaops.fusion.eligibility import is_map, is_pointwise, is_unmodified, settings_of
from mbaops.nn._fused.joining import can_join, joined
from mbaops.nn.pooling_level import PoolingLevel
from mbaops.ops import dense_conv, dispatch, linear
from mbaops.ops.attention import attention
from mbaops.ops.layer_norm import layer_norm
from mbaops.ops.layout import to_nhwc
from mbaops.ops.pooled_levels import pooled_levels
from mbaops.reference.pooled_levels import as_tokens, from_tokens
from mbaops.selection.choice import Candidate, Form


def _filters(level: Any) -> list[tuple[Any, int, int, int]]:
    """A level's convolutions, each with the size, stride and padding that it was built with."""
    position = level.position, 3, 1, 1
    return (
        [(level.pool, level.ratio, level.ratio, 0), position]
        if level.pooling == "conv"
        else [position]
    )


def is_as_built(module: Any, x: Tensor) -> bool:
    """Whether all the layers before the MRB may go uncalled."""
    embed, levels = module.embed, list(module.levels)
    if not (can_join(embed, nn.Conv2d, x) and is_pointwise(embed) and levels):
        return False
    width = embed.out_channels
    for norm in (module.embed_norm, module.level_norm, module.project_norm):
        if not (can_join(norm, nn.LayerNorm, x) and norm.normalized_shape == (width,)):
            return False
    for level in levels:
        if not is_unmodified(level, PoolingLevel) or level.pooling != levels[0].pooling:
            return False
        for conv, size, stride, padding in _filters(level):
            built = (size, size), (stride, stride), (padding, padding), (1, 1), width, "zeros"
            if not (can_join(conv, nn.Conv2d, x) and settings_of(conv) == built):
                return False
    linears = module.query, module.key_value, module.project
    return embed.in_channels == x.shape[1] and all([can_join(f, nn.Linear, x) for f in linears])


def are_alike(first: Any, second: Any) -> bool:
    """Whether two transformers, both as built, can share a convolution and a LayerNorm."""
    same_width = first.embed.out_channels == second.embed.out_channels
    return bool(same_width and first.embed_norm.eps == second.embed_norm.eps)


def _after_embedding(module: Any, tokens: Tensor, size: Sequence[int]) -> Tensor:
    levels, project = list(module.levels), module.project
    parameters = [t for level in levels for f in _filters(level) for t in parameters_of(f[0])]
    ratios = [level.ratio for level in levels]
    keys = pooled_levels(from_tokens(tokens, size), parameters, levels[0].pooling, ratios)
    (keys,) = layer_norm(keys, *parameters_of(module.level_norm), None, module.level_norm.eps)

    sources = *parameters_of(module.query), *parameters_of(module.key_value), project.weight
    w_query, b_query, w_keys, b_keys, w_project = joined(
        module, "linears", [[t] for t in sources], tokens.dtype
    )
    query, key_value = linear.run(tokens, w_query, b_query), linear.run(keys, w_keys, b_keys)
    projected = linear.run(attention(query, key_value, module.heads), w_project)
    norm = module.project_norm
    (normed,) = layer_norm(projected, *parameters_of(norm), project.bias, norm.eps)
    return module.mrb(from_tokens(normed, size))


def run_together(modules: Sequence[Any], x: Tensor) -> list[Tensor]:
    """The outputs of transformers that are as built and alike."""
    first = modules[0]
    weights, shifts = zip(*[parameters_of(module.embed) for module in modules], strict=True)
    affine = zip(*[parameters_of(module.embed_norm) for module in modules], strict=True)
    (weight,) = joined(first, "embed", [weights], dispatch.compute_dtype(x))
    scale, bias, shift = joined(first, "embed_norm", [*affine, shifts], None)
    embedded = as_tokens(dense_conv.run(to_nhwc(x), weight))
    tokens = layer_norm(embedded, scale, bias, shift, first.embed_norm.eps, len(modules))
    return [_after_embedding(m, t, x.shape[2:]) for m, t in zip(modules, tokens, strict=True)]


_FORM = Form("pooling_transformer", fused=Candidate(lambda module, x: run_together([module], x)[0]))


def transformer(module: Any, x: Tensor) -> Tensor | None:
    if not is_map(x):
        return None
    chosen = _FORM.pick(
        x, dispatch.needs_grad(x) or module.training, dtype=dispatch.compute_dtype(x)
    )
    return chosen(module, x) if chosen is not _FORM.stock and is_as_built(module, x) else None
