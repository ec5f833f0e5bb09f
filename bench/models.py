"""Times the models that bench/accuracy.py scores, on CamVid's sizes: python bench/models.py"""

import json
from pathlib import Path

import torch

import mbaops
from mbaops.atomic import write_file
from mbaops.benchmarks.contenders import Setting, make_step
from mbaops.benchmarks.suite import describe_machine
from mbaops.benchmarks.timing import time_in_turns
from mbaops.cli.allocator import keep_freed_memory

RESULTS = Path(__file__).parent / "results" / "models.json"
#: Each model's options.
MODELS = {
    "espnet_dbaspp": {},
    "espnet": {},
    **{m: {"backbone": "resnet18"} for m in ("mpfanet", "deeplabv3plus", "deeplabv3plus_mba")},
}
_CLASSES, _IMAGE, _CROPS = 11, (1, 3, 360, 480), (4, 3, 256, 256)


def main() -> None:
    keep_freed_memory()
    torch.manual_seed(0)
    models = {name: mbaops.create_model(name, _CLASSES, **given) for name, given in MODELS.items()}
    rows = {
        name: {**MODELS[name], "parameters": sum(p.numel() for p in model.parameters())}
        for name, model in models.items()
    }
    for mode, shape in (("forward", _IMAGE), ("train", _CROPS)):
        given = [torch.randn(shape)], Setting(mode == "train"), torch.channels_last
        options = {} if mode == "train" else {"transform": mbaops.freeze}
        steps = {name: make_step(model, *given, **options) for name, model in models.items()}
        for name, seconds in time_in_turns(steps, seconds=4).items():
            rows[name][mode] = round(1e3 * seconds, 2)
    record = {"machine": describe_machine("cpu"), "results": rows}
    write_file(RESULTS, json.dumps(record, indent=1) + "\n")
    print(*rows.items(), sep="\n")


if __name__ == "__main__":
    main()
