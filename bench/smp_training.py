"""Times a step of `mbaops train` on smp's networks beside the same networks in Lightning alone.

    python bench/smp_training.py DATA [--batch 8] [--crop 256] [--rounds 3] [--json FILE]

A step runs from the end of one batch to the end of the next. Ours includes reading and augmenting
the images of DATA. The peers get a batch that is ready in memory, and log nothing. "plain" is what
smp's examples do; "tuned" adds channels-last tensors and the fused optimiser. All train in float32
on the CPU with AdamW and cross-entropy, in turns, and the figure is the median of their steps.
"""

import argparse
import json
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

import mbaops
from mbaops.benchmarks.suite import describe_machine

NETWORKS = {"DeepLabV3Plus": "mobilenet_v2", "Unet": "resnet34"}
_CLOCKS = {"wall": time.perf_counter, "cpu": time.thread_time}
_WARM_UP = 2


class Stopwatch(Callback):
    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock, self.ends = clock, []

    def on_train_batch_end(self, *_: Any) -> None:
        self.ends.append(self.clock())

    def steps(self) -> list[float]:
        """The last step is left out, since ours ends with validation and saving."""
        return [end - start for start, end in pairwise(self.ends[_WARM_UP - 1 : -1])]


class Peer(LightningModule):
    def __init__(self, name: str, classes: int, is_tuned: bool) -> None:
        super().__init__()
        self.layout = torch.channels_last if is_tuned else torch.contiguous_format
        self.is_tuned = is_tuned
        model = smp.create_model(name, NETWORKS[name], encoder_weights=None, classes=classes)
        self.model = model.to(memory_format=self.layout)

    def training_step(self, batch: tuple[Tensor, Tensor], _: int) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self.model(images.contiguous(memory_format=self.layout)), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-3, fused=self.is_tuned or None)


def time_ours(name: str, arguments: argparse.Namespace) -> tuple[list[float], int]:
    """The steps' seconds, and the number of classes in the data."""
    stopwatch, steps = Stopwatch(_CLOCKS[arguments.clock]), _WARM_UP + arguments.steps + 1
    with tempfile.TemporaryDirectory() as folder:
        result = mbaops.train(
            model=f"smp:{name}",
            backbone=NETWORKS[name],
            pretrained=False,
            data=arguments.data,
            out=Path(folder) / "run",
            steps=steps,
            val_every=steps,
            batch=arguments.batch,
            crop=arguments.crop,
            accelerator="cpu",
            callbacks=[stopwatch],
            verbose=False,
        )
        return stopwatch.steps(), mbaops.load(result.folder / "model").config.num_outputs


def time_peer(
    name: str, classes: int, is_tuned: bool, arguments: argparse.Namespace
) -> list[float]:
    stopwatch, size = Stopwatch(_CLOCKS[arguments.clock]), (arguments.crop, arguments.crop)
    batch = torch.randn(arguments.batch, 3, *size), torch.randint(classes, (arguments.batch, *size))
    trainer = Trainer(accelerator="cpu", max_epochs=1, barebones=True, callbacks=[stopwatch])
    batches = (batch for _ in range(_WARM_UP + arguments.steps + 1))
    trainer.fit(Peer(name, classes, is_tuned), batches)
    return stopwatch.steps()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", help="a data set, such as CamVid")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--crop", type=int, default=256, help="a multiple of 32")
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each turn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clock", choices=_CLOCKS, default="wall", help="cpu uses one thread")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    if arguments.clock == "cpu":
        torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")

    results = {}
    for name in arguments.networks:
        seconds: dict[str, list[float]] = {"mbaops": [], "plain": [], "tuned": []}
        for _ in range(arguments.rounds):
            steps, classes = time_ours(name, arguments)
            seconds["mbaops"] += steps
            for peer in ("plain", "tuned"):
                seconds[peer] += time_peer(name, classes, peer == "tuned", arguments)
        title = f"{name} on {NETWORKS[name]}"
        results[title] = {who: statistics.median(steps) for who, steps in seconds.items()}
        ours, plain, tuned = results[title].values()
        print(
            f"{title}: {ours:.3f} s a step; plain {plain:.3f} s "
            f"({plain / ours:.2f}x), tuned {tuned:.3f} s ({tuned / ours:.2f}x)",
            flush=True,
        )
    if arguments.json:
        settings = {key: getattr(arguments, key) for key in ("batch", "crop", "clock")}
        content = {"machine": describe_machine("cpu"), **settings, "seconds": results}
        arguments.json.write_text(json.dumps(content, indent=2) + "\n")


if __name__ == "__main__":
    main()
