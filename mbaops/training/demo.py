"""`mbaops demo`: draws a data set, trains a small model on it, scores it and paints overlays."""

from itertools import count
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from mbaops.atomic import atomic_write, write_file
from mbaops.evaluation.evaluate import Evaluation, evaluate
from mbaops.inference.files import predict
from mbaops.training.run_folder import RunFolder
from mbaops.training.train import train

CLASSES = ("background", "disc", "triangle", "ring")
_SIDE = 64


def new_demo_folder(out: Path | None) -> Path:
    """`out`, which must be unused; by default the first free one of mbaops-demo, -2, -3, ..."""
    names = (Path("mbaops-demo" + (f"-{number}" if number > 1 else "")) for number in count(1))
    out = out or next(path for path in names if not path.exists())
    RunFolder(out).require_unused()
    return out


def run_demo(out: Path, steps: int = 400, device: str = "auto") -> Evaluation:
    """Writes everything to the new folder `out`, and returns the scores on held-out pictures.

    `device` is auto, cpu, cuda or mps.
    """
    RunFolder(out).require_unused()
    data, run = out / "data", out / "run"
    write_shapes(data, {"train": 400, "val": 24})
    train(model="espnet_dbaspp", data=data, out=run, steps=steps, val_every=100, accelerator=device)  # type: ignore[arg-type]
    predict(str(run / "model"), [data / "images" / "val"], out, device=device, progress=False)
    return evaluate(run / "model", data, device=device, out=out / "scores")


def write_shapes(folder: Path, sizes: dict[str, int], side: int = _SIDE, seed: int = 0) -> None:
    """Shapes in random colours on noisy ground, so that only their form tells their class."""
    random = np.random.default_rng(seed)
    for split, size in sizes.items():
        for index in range(size):
            for kind, pixels in zip(("images", "masks"), _scene(side, random), strict=True):
                path = folder / kind / split / f"{index:03d}.png"
                with atomic_write(path, durable=False) as draft:
                    Image.fromarray(pixels).save(draft)
    write_file(folder / "classes.txt", "\n".join(CLASSES) + "\n", durable=False)


def _scene(side: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    image = cv2.resize(random.uniform(0, 90, (4, 4, 3)), (side, side))
    mask = np.zeros((side, side), np.uint8)
    for quarter in random.permutation(4)[:3]:
        label = int(random.integers(1, len(CLASSES)))
        centre = (np.array(divmod(quarter, 2)) + random.uniform(0.35, 0.65, 2)) * side / 2
        radius = random.uniform(0.14, 0.22) * side
        shape = np.zeros_like(mask)
        corners = 3 if CLASSES[label] == "triangle" else 32
        angles = random.uniform(0, 2 * np.pi) + np.arange(corners) * 2 * np.pi / corners
        outline = radius * np.column_stack([np.cos(angles), np.sin(angles)])
        sizes = {"disc": [1.0], "triangle": [1.3], "ring": [1.0, 0.5]}[CLASSES[label]]
        cv2.fillPoly(
            shape, [np.rint(centre + size * outline).astype(np.int32) for size in sizes], 1
        )
        image[shape == 1], mask[shape == 1] = random.uniform(110, 255, 3), label
    return (image + random.normal(0, 10, image.shape)).clip(0, 255).astype(np.uint8), mask
