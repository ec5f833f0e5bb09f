"""Fused CPU and CUDA kernels for semantic segmentation in PyTorch.

Names load on first use, so that the command line can answer without importing torch, and only
those who use an extra need it.
"""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

from mbaops.lazy import import_with_extra, submodules_of

if TYPE_CHECKING:
    from mbaops import models, nn, ops, reference, selection
    from mbaops.evaluation.evaluate import evaluate
    from mbaops.export import export_onnx
    from mbaops.inference import Predictor
    from mbaops.models import create_model, load, save
    from mbaops.patching import patch, unpatch
    from mbaops.patching.freezing import freeze
    from mbaops.selection.backend import use_reference
    from mbaops.selection.tuning import tune
    from mbaops.training.train import resume, train

    __version__: str

# Run from a checkout, the sources shadow the installed package, which holds the compiled kernels.
__path__ = extend_path(__path__, __name__)

__all__ = [
    "Predictor",
    "create_model",
    "evaluate",
    "export_onnx",
    "freeze",
    "load",
    "models",
    "nn",
    "ops",
    "patch",
    "reference",
    "resume",
    "save",
    "selection",
    "train",
    "tune",
    "unpatch",
    "use_reference",
]

_HOMES = {
    "Predictor": "inference",
    "create_model": "models",
    "evaluate": "evaluation.evaluate",
    "export_onnx": "export",
    "freeze": "patching.freezing",
    "load": "models",
    "patch": "patching",
    "resume": "training.train",
    "save": "models",
    "train": "training.train",
    "tune": "selection.tuning",
    "unpatch": "patching",
    "use_reference": "selection.backend",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("mbaops")
    if name not in _HOMES:
        return submodules_of(__name__)(name)
    globals()[name] = getattr(import_with_extra(f"mbaops.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
