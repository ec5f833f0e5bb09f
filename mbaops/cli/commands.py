"""Each command calls one Python function and prints the outcome. Docstrings are the help."""

import json
from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from mbaops.atomic import make_folder
from mbaops.cli.allocator import keep_freed_memory
from mbaops.data.options import Augmentation, DataOptions
from mbaops.errors import InputError, print_lines, print_message
from mbaops.extras import require
from mbaops.training.config import TrainConfig

_READING = ("numpy", "PIL", "cv2", "yaml", "rich", "safetensors")
_TRAINING = (*_READING, "lightning", "matplotlib", "tensorboard")


def info(arguments: Namespace) -> None:
    """Show the versions, the instruction set and the state of each back end."""
    from mbaops.native import describe

    facts = describe()
    width = max(map(len, facts))
    for name, value in facts.items():
        print(f"{name:<{width}}  {value}")


def demo(arguments: Namespace) -> None:
    """Time the ops, then train and score a small model on generated data."""
    require("train", *_TRAINING)
    from mbaops import benchmarks
    from mbaops.cli.tables import print_evaluation
    from mbaops.inference.predictor import choose_device
    from mbaops.training.demo import new_demo_folder, run_demo

    out = new_demo_folder(arguments.out)
    device = choose_device(arguments.device).type
    benchmarks.run(["demo"], quick=True, device="cuda" if device == "cuda" else "cpu")
    print("\nTraining the improved ESPNet to tell shapes apart", flush=True)
    keep_freed_memory()
    print_evaluation(run_demo(out, device=device))
    print_lines(
        f"\nThe overlays are in {out / 'overlays'}, and the model is {out / 'run' / 'model'}"
    )


def bench(arguments: Namespace) -> None:
    """Time ops and models against their fastest peers."""
    from mbaops import benchmarks

    if arguments.json:
        make_folder(arguments.json.parent)
    keep_freed_memory()
    benchmarks.run(
        arguments.names,
        quick=arguments.quick,
        json_path=arguments.json,
        device=arguments.device,
        dtype=arguments.dtype,
        modes=arguments.modes,
    )


def tune(arguments: Namespace) -> None:
    """Time each op's candidates on this machine, and keep the fastest."""
    require("train", *_READING)
    from mbaops.benchmarks.tuning import DEFAULT_MODELS, tune_model

    keep_freed_memory()
    for model in [arguments.model] if arguments.model else DEFAULT_MODELS:
        for mode in arguments.modes:
            print_lines(f"Tuning {model} ({mode})")
            options = arguments.size, arguments.batch, arguments.device, arguments.dtype
            report = tune_model(model, mode == "train", *options)
            print_lines(report)
            if report.timings and not report.files:
                raise InputError("the choices could not be saved; set MBAOPS_TUNING_DIR")


def check(arguments: Namespace) -> int:
    """List a data set's problems and classes, and draw augmented samples."""
    require("train", *_READING)
    from mbaops.cli.tables import print_dataset
    from mbaops.evaluation.data_check import check

    dataset, sheet = check(
        arguments.data,
        DataOptions(**_settings(arguments, DataOptions)),
        Augmentation(**_settings(arguments, Augmentation)),
        multilabel=arguments.multilabel,
        sheet=arguments.out,
        overwrite=arguments.overwrite,
        progress=True,
    )
    print_dataset(dataset)
    if sheet:
        print_lines(f"No problems found. Augmented samples are drawn in {sheet}")
    return 1 if dataset.problems else 0


def train(arguments: Namespace) -> None:
    """Train a model, or resume a run."""
    require("train", *_TRAINING)
    settings = _settings(arguments, TrainConfig)
    if arguments.resume:
        folders = {Path(folder).resolve() for folder in (arguments.resume, arguments.out) if folder}
        if arguments.config or len(folders) > 1:
            raise InputError("--resume continues a run in its own folder, with its own config")
    from mbaops.training.train import resume, train

    keep_freed_memory()
    if arguments.resume:
        result = resume(arguments.resume, **settings)
    else:
        result = train(arguments.config, out=arguments.out, **settings)
    if result.is_main:
        print_lines(
            f"Trained for {result.steps} steps. The best model, of step {result.best_step}, "
            f"scores {result.best_score:.4f} and is in {result.folder / 'model'}"
        )


def evaluate(arguments: Namespace) -> None:
    """Score a model or an ONNX file on a data set."""
    require("train", *_READING, *(["matplotlib"] if arguments.out else []))
    from mbaops.cli.tables import print_evaluation
    from mbaops.evaluation.evaluate import evaluate

    keep_freed_memory()
    evaluation = evaluate(
        _model(arguments),
        arguments.data,
        arguments.split,
        options=DataOptions(**_settings(arguments, DataOptions)),
        flip=arguments.mirror,
        scales=arguments.scales,
        tile=arguments.tile,
        dtype=arguments.dtype,
        threshold=arguments.threshold,
        device=arguments.device,
        out=arguments.out,
        overwrite=arguments.overwrite,
        progress=True,
    )
    if not evaluation.is_main:
        return
    for note in evaluation.notes:
        print_message("note", note)
    if arguments.json:
        print(json.dumps(evaluation.to_json()))
    else:
        print_evaluation(evaluation)


def predict(arguments: Namespace) -> int:
    """Write masks and overlays for images and videos."""
    require("train", *_READING)
    from mbaops.inference.files import predict

    keep_freed_memory()
    report = predict(
        _model(arguments),
        arguments.inputs,
        arguments.out,
        device=arguments.device,
        tile=arguments.tile,
        dtype=arguments.dtype,
        threshold=arguments.threshold,
        probabilities=arguments.probabilities,
        overlays=arguments.overlays,
        overwrite=arguments.overwrite,
    )
    for failure in report.failures:
        print_message("error", failure)
    print_lines(report)
    return 1 if report.failures else 0


def export(arguments: Namespace) -> None:
    """Write a model as ONNX, checked in ONNX Runtime."""
    require("export", *_READING, "onnx", "onnxruntime", "onnxscript")
    from mbaops.export import export_onnx

    report = export_onnx(
        _model(arguments),
        arguments.out,
        size=tuple(arguments.input_size) if arguments.input_size else None,
        white_level=arguments.white,
        threshold=arguments.threshold,
        half=arguments.half,
        int8=arguments.int8,
        winograd=arguments.winograd,
        data=arguments.data,
        options=DataOptions(**_settings(arguments, DataOptions)),
        overwrite=arguments.overwrite,
        progress=True,
    )
    for note in report.notes:
        print_message("note", note)
    print_lines(report)


def import_checkpoint(arguments: Namespace) -> None:
    """Turn another project's checkpoint into a model folder."""
    require("train", *_READING)
    from mbaops.data.class_files import read_outputs
    from mbaops.models.importers import import_deeplabv3plus, import_espnet, import_smp

    shared = {name: getattr(arguments, name) for name in ("preset", "class_names", "overwrite")}
    if arguments.class_file:
        shared["class_names"], shared["palette"] = read_outputs(arguments.class_file)
    files = arguments.file, arguments.out
    if arguments.format == "espnet":
        config = import_espnet(*files, mean=arguments.mean, std=arguments.std, **shared)
    elif arguments.format == "smp":
        shared |= {name: getattr(arguments, name) for name in ("mean", "std", "size", "multilabel")}
        config = import_smp(*files, **shared)
    else:
        config = import_deeplabv3plus(*files, output_stride=arguments.output_stride, **shared)
    print_lines(f"Wrote {config.architecture} with {config.num_classes} classes to {arguments.out}")
    if arguments.format == "smp":
        how = config.preprocessing
        mean, std = (" ".join(f"{value:.4g}" for value in values) for values in (how.mean, how.std))
        size = "are resized to {1}x{0}".format(*how.size) if how.size else "keep their size"
        print_lines(f"Its task is {config.task}. Images {size}; mean {mean}, std {std}")


def _model(arguments: Namespace) -> Any:
    """MODEL as it is given, or its weights in the network that --model builds."""
    from mbaops.models import load

    return load(arguments.model, arguments.builder) if arguments.builder else arguments.model


def _settings(arguments: Namespace, settings: Any) -> dict[str, Any]:
    """The flags that were given for the fields of a dataclass, with their types."""
    from mbaops.training.settings import parse_options, typed

    names = {item.name for item in fields(settings)}
    given = {name: value for name, value in vars(arguments).items() if name in names}
    if "options" in given:
        given["options"] = parse_options(given["options"])
    return typed(given)
