"""Draws runs of the commands for the sweep, on generated pictures and untrained models."""

import io
import math
from collections.abc import Callable
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from functools import partial
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

import mbaops
from mbaops import cli
from mbaops.training.demo import CLASSES, write_shapes

COMMANDS = ("mbaops predict", "mbaops eval", "mbaops train")

# Each model's options, and the pixels that it predicts in about half a second.
_RESNET18 = {"backbone": "resnet18"}
_MODELS: dict[str, tuple[dict[str, str], float]] = {
    "espnet": ({}, 3e6),
    "espnet_dbaspp": ({}, 3e6),
    "deeplabv3plus": (_RESNET18, 8e5),
    "deeplabv3plus_mba": (_RESNET18, 5e5),
    "mpfanet": (_RESNET18, 5e5),
}
_MOST_IMAGES = 100


def draw_command(
    command: str, rng: Random, folder: Path
) -> tuple[str, dict[str, Callable[[], None]]]:
    """A description, and the same command on our kernels and on stock ops. Files go to `folder`."""
    name = rng.choice(list(_MODELS))
    options, pixels = _MODELS[name]
    side = round(math.exp(rng.uniform(math.log(33), math.log(pixels) / 2)))
    data, model = folder / "data", folder / "model"
    if command == "mbaops train":
        side //= 2
        batch = rng.choice([b for b in (1, 2, 3, 8, 16, 32) if b * side**2 <= pixels / 3])
        steps = min(max(round(pixels / 2 / (batch * side**2)), 2), 10)
        write_shapes(data, {"train": 4, "val": 1}, side)
        case = f"{name}, {steps} steps of {batch} at {side}x{side}"
        flags = ["--model", name, "--data", data, "--steps", steps, "--batch", batch]
        flags += ["--no-pretrained", *(f"--{key}={value}" for key, value in options.items())]
    else:
        images = min(max(round(pixels / side**2), 1), _MOST_IMAGES)
        write_shapes(data, {"val": images}, side)
        mbaops.save(mbaops.create_model(name, len(CLASSES), **options), model)
        case = f"{name}, {images} images of {side}x{side}"
        flags = [model, *(["--data", data] if command == "mbaops eval" else [data / "images"])]
    outputs = (folder / str(number) for number in count())

    def run(path: Callable[[], Any]) -> None:
        out = [] if command == "mbaops eval" else ["--out", next(outputs)]
        with path(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as messages:
            failed = cli.main([command.split()[1], *map(str, flags + out)])
        if failed:
            raise RuntimeError(messages.getvalue())

    return case, {"ours": partial(run, nullcontext), "stock": partial(run, mbaops.use_reference)}
