"""Tunes a whole network on random images, as `mbaops predict` and `mbaops train` will run it."""

from collections.abc import Sequence
from pathlib import Path

import torch

from mbaops.errors import InputError
from mbaops.inference.predictor import choose_device
from mbaops.models import MODEL_NAMES, config_of, create_model, load, smp
from mbaops.patching.freezing import freeze
from mbaops.selection.tuning import TuningReport, tune

DEFAULT_MODELS = ("espnet", "espnet_dbaspp", "deeplabv3plus_mba", "mpfanet")
_CLASSES = 21


def tune_model(
    model: str, training: bool, size: Sequence[int], batch: int | None, device: str, dtype: str
) -> TuningReport:
    """Tunes a model folder, or a fresh network of the architecture that ``model`` names."""
    batch = (2 if training else 1) if batch is None else batch
    if min(batch, *size) < 1:
        raise InputError(f"--size and --batch must be at least 1, got {list(size)} and {batch}")
    is_name = (model in MODEL_NAMES or model.startswith(smp.PREFIX)) and not Path(model).exists()
    network, place = (
        create_model(model, _CLASSES) if is_name else load(model),
        choose_device(device),
    )
    channels = config_of(network).in_channels
    network = (network.train() if training else freeze(network)).to(place)
    # Decoded images have their channels innermost.
    images = torch.randn(batch, *size, channels, device=place).permute(0, 3, 1, 2)
    precision = torch.autocast(place.type, getattr(torch, dtype), enabled=dtype != "float32")
    with torch.set_grad_enabled(training), precision:
        return tune(network, images)
