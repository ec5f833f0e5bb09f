"""Whole networks, and the folders that they are saved in."""

from mbaops.lazy import submodules_of
from mbaops.models.config import ModelConfig, Preprocessing, config_of, set_config
from mbaops.models.custom import as_network, custom_model, is_custom_name
from mbaops.models.folder import load, save
from mbaops.models.network import Adapter, Network
from mbaops.models.registry import MODEL_NAMES, create_model

__getattr__ = submodules_of(__name__)

__all__ = [
    "MODEL_NAMES",
    "Adapter",
    "ModelConfig",
    "Network",
    "Preprocessing",
    "as_network",
    "config_of",
    "create_model",
    "custom_model",
    "is_custom_name",
    "load",
    "save",
    "set_config",
]
