"""The fused loss as a module."""

from torch import Tensor, nn

from mbaops.ops.upsample import check_loss_options, upsample_cross_entropy
from mbaops.reference.upsample import Reduction


class UpsampleCrossEntropy(nn.Module):
    """`nn.CrossEntropyLoss` of logits that are resized bilinearly to the target's size.

    It takes (N, C, h, w) logits and (N, H, W) integer labels, and never stores the resized logits.
    `mbaops.ops.upsample_cross_entropy` describes the result.

    Args:
        weight: (C,) class weights. They are a buffer, so they move and are saved with the module.
        ignore_index: the label of pixels that do not count.
        reduction: "mean", "sum", or "none" for the (N, H, W) losses of the pixels.
        label_smoothing: the share of each label, from 0 to 1, that is spread over all classes.
        align_corners: as in `F.interpolate`.

    Example::

        criterion = UpsampleCrossEntropy(label_smoothing=0.1)
        loss = criterion(torch.randn(2, 21, 32, 32), torch.randint(21, (2, 128, 128)))
    """

    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = 255,
        *,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        align_corners: bool = False,
    ) -> None:
        super().__init__()
        check_loss_options("UpsampleCrossEntropy", reduction, label_smoothing, align_corners)
        self.register_buffer("weight", weight)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.align_corners = align_corners

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return upsample_cross_entropy(
            logits,
            target,
            self.weight,
            self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            align_corners=self.align_corners,
        )

    def extra_repr(self) -> str:
        names = "ignore_index", "reduction", "label_smoothing", "align_corners"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
