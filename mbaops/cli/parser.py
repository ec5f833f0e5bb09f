"""The commands and their flags."""

import argparse
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from mbaops.cli import commands
from mbaops.data.options import Augmentation, DataOptions
from mbaops.training.config import TrainConfig

_MODEL = "model folder, or hf://owner/name"
_DATA = "a folder, an Ultralytics YAML or the CIFAR-100 archive"
_DTYPES = ("float32", "bfloat16", "float16")
# A trained model has settled these.
_TRAINING_FLAGS = ("val_fraction", "split_seed", "in_channels", "size")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mbaops", description="Fused kernels and models for semantic segmentation."
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, command, add_flags in (
        ("info", commands.info, None),
        ("demo", commands.demo, _demo_flags),
        ("bench", commands.bench, _bench_flags),
        ("tune", commands.tune, _tune_flags),
        ("check", commands.check, _check_flags),
        ("train", commands.train, _train_flags),
        ("eval", commands.evaluate, _eval_flags),
        ("predict", commands.predict, _predict_flags),
        ("export", commands.export, _export_flags),
        ("import", commands.import_checkpoint, _import_flags),
    ):
        subparser = subparsers.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        subparser.set_defaults(command=command)
        if add_flags:
            add_flags(subparser)
    return parser


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        import mbaops

        print(mbaops.__version__)
        parser.exit()


def _demo_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, help="new folder (default: mbaops-demo)")
    parser.add_argument("--device", default="auto", choices=("auto", "cpu", "cuda", "mps"))


def _bench_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="cases or groups of cases (default: all)")
    add("--quick", action="store_true", help="compare with eager PyTorch only")
    add("--device", choices=("cpu", "cuda"), help="default: the GPU if there is one")
    add("--dtype", default="float32", choices=_DTYPES)
    add("--modes", nargs="+", default=["forward", "train"], choices=("forward", "train"))
    add("--json", type=Path, metavar="FILE", help="also write the results here")


def _tune_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help=f"model name, {_MODEL} (default: see below)")
    add("--size", type=int, nargs=2, default=[512, 512], metavar=("H", "W"), help="of the images")
    add("--batch", type=int, help="images in a batch (default: 1, and 2 in training)")
    add("--modes", nargs="+", default=["forward"], choices=("forward", "train"))
    add("--device", default="auto", help="such as cpu or cuda:1 (default: auto)")
    add("--dtype", default="float32", choices=_DTYPES)
    parser.epilog = "Without MODEL, it tunes espnet, espnet_dbaspp, deeplabv3plus_mba and mpfanet."


def _check_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="?", metavar="DATA", help=_DATA)
    parser.add_argument("--out", metavar="FILE", help="sheet of samples (default: a temporary one)")
    parser.add_argument("--multilabel", action="store_true", help="read a mask for each class")
    _overwrite_flag(parser)
    _setting_flags(parser, "data", DataOptions)
    _setting_flags(parser, "augmentation", Augmentation)


def _train_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s --model NAME (--data DIR | --images DIR --masks DIR) --out RUN [...]\n"
        "       %(prog)s --resume RUN [--model package.module:function]"
    )
    parser.epilog = (
        "The defaults shown are general ones; each model changes a few (docs/training.md)."
    )
    add = parser.add_argument
    add("--out", metavar="RUN", help="new folder; RUN/model is the best model, RUN/last the newest")
    add("--resume", metavar="RUN", help="continue this run from its checkpoint")
    add("--config", metavar="FILE", help="YAML file of settings, or a recipe such as mba-aspp-voc")
    inherited = {item.name for cls in (DataOptions, Augmentation) for item in fields(cls)}
    _setting_flags(parser, "training", TrainConfig, lambda name: name not in inherited)
    _setting_flags(parser, "data", DataOptions)
    _setting_flags(parser, "augmentation", Augmentation)


def _eval_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _model_flags(parser, f"{_MODEL}; or an exported FILE.onnx")
    add("--data", metavar="DIR", help=_DATA)
    add("--split", default="val", help="train, val (default), test or all")
    add("--json", action="store_true", help="print one JSON object in place of the table")
    add("--out", metavar="DIR", help="write JSON, CSV, the confusion matrix and the worst images")
    add("--flip", dest="mirror", action="store_true", help="average with the mirrored image")
    add("--scales", type=float, nargs="+", default=[1.0], help="average over these scales")
    _predictor_flags(parser)
    _setting_flags(parser, "data", DataOptions, lambda name: name not in _TRAINING_FLAGS)


def _predict_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _model_flags(parser)
    add("inputs", nargs="+", metavar="INPUT", help="images, videos and folders of them")
    add("--out", required=True, metavar="DIR", help="receives masks/ and overlays/")
    add("--probabilities", action="store_true", help="also write each class's probabilities")
    add("--no-overlays", dest="overlays", action="store_false", help="write no overlays")
    _predictor_flags(parser)


def _export_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _model_flags(parser)
    add("--out", required=True, metavar="FILE.onnx", help="file to write")
    add(
        "--size",
        dest="input_size",
        type=int,
        nargs=2,
        metavar=("H", "W"),
        help="fix the input's size",
    )
    add("--white-level", dest="white", type=float, metavar="X", help="take float32 from 0 to X")
    add("--half", action="store_true", help="store and compute in float16")
    add("--int8", action="store_true", help="quantise, with ranges from the training images")
    add("--winograd", action="store_true", help="faster 3x3s for a CPU in float32; needs --size")
    add("--data", metavar="DIR", help=f"compare the score and time with float32 on {_DATA}")
    _overwrite_flag(parser)
    settled = (*_TRAINING_FLAGS, "white_level")
    _setting_flags(parser, "data", DataOptions, lambda name: name not in settled)


def _import_flags(parser: argparse.ArgumentParser) -> None:
    formats = parser.add_subparsers(title="formats", dest="format", required=True)
    espnet = formats.add_parser("espnet", help="the ESPNet authors' weights")
    deeplab = formats.add_parser("deeplabv3plus", help="a checkpoint of DeepLabV3Plus-Pytorch")
    smp = formats.add_parser("smp", help="a saved model of segmentation_models.pytorch")
    for each, source, presets in (
        (espnet, "FILE", ("camvid", "cityscapes")),
        (deeplab, "FILE", ("voc", "cityscapes")),
        (smp, "FOLDER_OR_HUB_ID", ("camvid", "cityscapes", "voc")),
    ):
        add = each.add_argument
        add("file", metavar=source)
        add("--out", required=True, metavar="MODEL", help="model folder to write")
        add("--preset", choices=presets, help="data set that the weights were trained on")
        names = each.add_mutually_exclusive_group().add_argument
        names(*_spellings("class_names"), nargs="+", metavar="NAME", help="one for each class")
        names(*_spellings("class_file"), type=Path, metavar="FILE", help="file of class names")
        _overwrite_flag(each)
    for name in ("mean", "std"):
        description = f"the training set's {name}, on the scale 0 to 255"
        espnet.add_argument(f"--{name}", type=float, nargs=3, metavar=(*"BGR",), help=description)
        description = f"each band's {name} from 0 to 1, in place of the folder's preprocessing"
        smp.add_argument(f"--{name}", type=float, nargs="+", metavar="X", help=description)
    smp.add_argument("--size", type=int, nargs=2, metavar=(*"HW",), help="resize images to this")
    smp.add_argument("--multilabel", action="store_true", help="each output is a mask of its own")
    deeplab.add_argument(
        *_spellings("output_stride"), type=int, choices=(8, 16), help="as in training"
    )


def _model_flags(parser: argparse.ArgumentParser, description: str = _MODEL) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=description)
    add("--model", dest="builder", metavar="MODULE:FUNCTION", help="builds a network of your own")
    add(
        "--threshold",
        type=float,
        metavar="P",
        help="for binary and multi-label models (default: 0.5)",
    )


def _predictor_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="such as cpu or cuda:1 (default: auto)")
    parser.add_argument("--tile", type=int, help="cut images into tiles of this side")
    parser.add_argument("--dtype", default="float32", choices=_DTYPES, help="default: float32")
    _overwrite_flag(parser)


def _overwrite_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results")


def _setting_flags(
    parser: argparse.ArgumentParser,
    title: str,
    settings: Any,
    is_wanted: Callable[[str], bool] = lambda name: True,
) -> None:
    """A flag for each field of a dataclass. Values stay text, and flags not given stay absent."""
    group = parser.add_argument_group(title, argument_default=argparse.SUPPRESS)
    for item in fields(settings):
        if not is_wanted(item.name):
            continue
        description = item.metadata["help"]
        if isinstance(item.default, bool | int | float | str | tuple) and item.default != "":
            description += f" (default: {item.default})"
        group.add_argument(*_spellings(item.name), help=description, **_form(item))
        if item.name == "pretrained":
            off = "start from a random backbone"
            group.add_argument("--no-pretrained", dest=item.name, action="store_false", help=off)


def _form(item: Field[Any]) -> dict[str, Any]:
    if item.type is bool:
        return {"action": argparse.BooleanOptionalAction}
    if item.name == "size":
        return {"nargs": 2, "metavar": ("H", "W")}
    forms: dict[Any, dict[str, Any]] = {
        Literal: {"choices": get_args(item.type)},
        tuple: {"nargs": len(get_args(item.type)), "metavar": "X"},
        dict: {"nargs": "+", "action": "extend", "metavar": "NAME=VALUE"},
    }
    kinds = get_args(item.type) or (item.type,)
    metavar = "N" if int in kinds else "X" if float in kinds else item.name.upper()
    return forms.get(get_origin(item.type), {"metavar": metavar})


def _spellings(name: str) -> list[str]:
    """With hyphens, and as the key is written in a config file."""
    return list(dict.fromkeys(["--" + name.replace("_", "-"), "--" + name]))
