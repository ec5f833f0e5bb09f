"""The fused BatchNorm and activation, for use in other modules."""

from collections.abc import Sequence

from torch import Tensor, nn

from mbaops import fusion


def norm_act(
    x: Tensor | Sequence[Tensor],
    norm: nn.Module | None,
    act: nn.Module | int | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`act(norm(cat(x, dim=1)) + residual)`, fused as far as the modules allow.

    Args:
        x: a map, or several.
        norm: a `BatchNorm2d` in any mode and with any options. Any other module, one with hooks,
            and a `SyncBatchNorm` that has to synchronise, is called as it is.
        act: an activation module, or a number from `mbaops.reference.activation`. One that the
            kernels lack is called as it is.
        residual: added before the activation.
    """
    return fusion.run_joined([norm, fusion.Add(residual), act], x)
