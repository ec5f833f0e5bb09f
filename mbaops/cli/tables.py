"""Tables for the terminal. Class and file names are printed as they are, never as markup."""

import math
from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Table

from mbaops.data.dataset import Dataset
from mbaops.errors import printable
from mbaops.evaluation.evaluate import Evaluation
from mbaops.progress import plain_console

_WORST_SHOWN = 3


def print_evaluation(evaluation: Evaluation) -> None:
    result, classifies = evaluation.result, evaluation.task == "classification"
    _print_table(
        ["class", "IoU", "Dice", "recall", "precision", "images" if classifies else "pixels"],
        (
            [name, _percent(iou, "absent"), *map(_percent, (dice, recall, precision)), f"{count:,}"]
            for name, iou, recall, precision, count, dice in evaluation.class_rows()
        ),
    )
    scores = result.scores
    summary = {"accuracy": scores.pixel_accuracy, "mean recall": scores.mpa}
    if not classifies:
        summary = {"mIoU": scores.miou, "MPA": scores.mpa, "FWIoU": scores.fwiou}
        summary |= {"pixel accuracy": scores.pixel_accuracy, "Dice": scores.dice}
    figures = ", ".join(f"{name} {_percent(value)}" for name, value in summary.items())
    print(f"{result.images} {evaluation.split} images: {figures}")
    for sample, error in [] if classifies else result.worst[:_WORST_SHOWN]:
        print(f"  {_percent(error)} wrong: {printable(sample.name)}")


def print_dataset(dataset: Dataset) -> None:
    sizes = ", ".join(f"{len(samples)} {split}" for split, samples in dataset.splits.items())
    print(f"{dataset.layout.kind}, for {dataset.task}: {sizes} images")
    shares = [dataset.class_shares(split) for split in dataset.splits]
    scheme = dataset.scheme
    _print_table(
        ["class", "id", *dataset.splits],
        (
            [name, str(index), *(_percent(s[index]) if scored else "ignored" for s in shares)]
            for index, (name, scored) in enumerate(zip(scheme.names, scheme.scored, strict=True))
        ),
    )
    for kind, lines in (("note", dataset.notes), ("problem", dataset.problems)):
        for line in lines:
            print(f"{kind}: {printable(line)}")


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    plain_console().print(table)


def _percent(fraction: float, undefined: str = "-") -> str:
    return undefined if math.isnan(fraction) else f"{fraction:.2%}"
