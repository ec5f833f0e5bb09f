"""A run's history as pictures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from mbaops.atomic import atomic_write
from mbaops.evaluation import lettering
from mbaops.nn.aspp import Pyramid
from mbaops.nn.cap import CAPConcat
from mbaops.nn.conv_block import ConvBlock
from mbaops.nn.global_pooling import CARAFEPooling
from mbaops.nn.pooling_transformer import PoolingTransformer
from mbaops.training.logs import IOU_PREFIX, Row

_LOSSES = {"loss": "training", "val_loss": "validation"}
_SCORES = {
    "miou": {
        "miou": "mIoU",
        "dice": "mean Dice",
        "mpa": "mean recall",
        "fwiou": "FWIoU",
        "pixel_accuracy": "pixel accuracy",
    },
    "pixel_accuracy": {"pixel_accuracy": "accuracy", "mpa": "mean recall"},
}
# Ten colours in two styles of line tell this many curves apart.
_MOST_CURVES = 20
_MOST_DOTS = 50


def cap_branches(model: nn.Module) -> dict[CAPConcat, list[str]]:
    """Each CAP layer of a model, with the names of the branches that it scales."""
    pyramids = {layer.caps: layer for layer in model.modules() if isinstance(layer, Pyramid)}
    return {
        cap: [_branch_name(branch) for branch in pyramids[cap].branches]
        if cap in pyramids
        else [f"{name}, branch {index}" for index in range(1, len(cap.weights) + 1)]
        for name, cap in model.named_modules()
        if isinstance(cap, CAPConcat)
    }


def draw_curves(history: Sequence[Row], metric: str, branches: Sequence[str], folder: Path) -> None:
    """Writes curves.png, and cap_scales.png for a model that has CAPs on `branches`."""
    panels = {"Loss": _LOSSES, "Validation scores": _SCORES[metric]}
    latest = {name: iou for row in history for name, iou in row.items()}
    ious = [name for name in latest if name.startswith(IOU_PREFIX)]
    if ious:
        worst = sorted(ious, key=latest.__getitem__)[:_MOST_CURVES]
        title = "each class" if len(ious) == len(worst) else f"the {len(worst)} worst classes"
        panels[f"IoU of {title}"] = {name: name[len(IOU_PREFIX) :][:30] for name in worst[::-1]}
    _plot(history, panels, folder / "curves.png")
    if branches:
        labels = {f"scale_{index}": name for index, name in enumerate(branches, 1)}
        _plot(history, {"CAP scale of each branch": labels}, folder / "cap_scales.png")


def _branch_name(branch: nn.Module) -> str:
    """As the option `branches` has it, for those that it chooses among."""
    if isinstance(branch, ConvBlock):
        is_pointwise = branch.conv.kernel_size == (1, 1)
        return "1x1" if is_pointwise else f"3x3, rate {branch.conv.dilation[0]}"
    if isinstance(branch, CARAFEPooling):
        return f"carafe_{branch.pooling}"
    if isinstance(branch, PoolingTransformer):
        return f"ppt_{branch.levels[0].pooling}"
    return type(branch).__name__


def _plot(history: Sequence[Row], panels: dict[str, dict[str, str]], path: Path) -> None:
    """`panels` takes each title to its columns and their labels."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure((10, 3.6 * len(panels)))
    figure.subplots_adjust(0.07, 0.15 / len(panels), 0.76, 1 - 0.1 / len(panels), hspace=0.3)
    for index, (title, labels) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(len(panels), 1, index, title=title, xlabel="step")
        lines: list[Any] = []
        for count, name in enumerate(labels):
            rows = [row for row in history if name in row]
            style = "." * (len(rows) < _MOST_DOTS) + ("-" if count < _MOST_CURVES // 2 else "--")
            lines += axes.plot([row["step"] for row in rows], [row[name] for row in rows], style)
        axes.grid(alpha=0.3)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        texts = [lettering.legible(label) for label in labels.values()]
        font = {
            "size": 9 if len(texts) <= 14 else 6.5,
            "family": lettering.matplotlib_families(texts),
        }
        legend = axes.legend(lines, texts, prop=font, loc="center left", bbox_to_anchor=(1.01, 0.5))
        for text in legend.get_texts():
            text.set_parse_math(False)
    with atomic_write(path, durable=False) as draft:
        figure.savefig(draft)
