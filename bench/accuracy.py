"""Trains models on CamVid with `mbaops train`, and scores them on val.

    python bench/accuracy.py CAMVID [RUN...] [--seeds 1] [--gpu-study] [--json FILE]

The score is that of the last step's model, so validation picks nothing.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_KEPT = ("miou", "mpa", "fwiou", "pixel_accuracy", "per_class_iou")
_SHORT, _LONG = "--steps 800 --batch 6 --crop 256", "--steps 6000 --batch 6 --crop 256"
_PLAIN = "--loss cross_entropy --rare-crops 0 --ema 0"
_RESNET18 = "--backbone resnet18.a1_in1k --steps {} --batch 4 --crop 256"
_RESNET50 = "--backbone resnet50.a1_in1k --steps 3000 --batch 8 --crop 353"

RUNS = {
    "espnet_dbaspp-short": f"--model espnet_dbaspp {_SHORT}",
    "espnet_dbaspp": f"--model espnet_dbaspp {_LONG}",
    **{f"{m}-plain": f"--model {m} {_LONG} {_PLAIN}" for m in ("espnet_dbaspp", "espnet")},
    **{
        f"{model}{suffix}": f"--model {model} {_RESNET18.format(steps)}"
        for suffix, steps in (("-short", 600), ("", 1200))
        for model in ("deeplabv3plus", "deeplabv3plus_mba", "mpfanet")
    },
}
_MBA = f"--model deeplabv3plus_mba {_RESNET50}"
GPU_STUDY = {
    "resnet50-baseline": f"--model deeplabv3plus {_RESNET50}",
    "resnet50-mba": _MBA,
    "resnet50-no-caps": f"{_MBA} --options caps=false",
    **{f"resnet50-reset-{s}": f"{_MBA} --cap-reset {s}" for s in ("never", "every_epoch")},
    **{f"resnet50-{a}": f"{_MBA} --options aggregator={a}" for a in ("conv", "mrb", "overlap_cnn")},
}


def _mbaops(*arguments: Any) -> str:
    command = [sys.executable, "-m", "mbaops", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def score(data: Path, flags: str, seed: int) -> dict[str, Any]:
    """Trains one model in a temporary folder, and returns its scores."""
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        common = "--data", data, "--classes", 11, "--ignore", 11
        _mbaops("train", *flags.split(), *common, "--seed", seed, "--out", run)
        scores = json.loads(
            _mbaops("eval", run / "last", "--data", data, "--split", "val", "--json")
        )
    return {"flags": flags, "seed": seed, **{key: scores[key] for key in _KEPT}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=", ".join(RUNS))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--gpu-study", action="store_true", help="ResNet-50 and the ablations")
    parser.add_argument("--json", type=Path, help="adds to this file")
    arguments = parser.parse_args()
    path = arguments.json
    results = json.loads(path.read_text()) if path and path.exists() else {}
    for name in arguments.runs or (GPU_STUDY if arguments.gpu_study else RUNS):
        flags = (RUNS | GPU_STUDY)[name]
        results[name] = [score(arguments.data, flags, seed) for seed in range(arguments.seeds)]
        print(name, *(f"{result['miou']:.4f}" for result in results[name]), flush=True)
        if path:
            path.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
