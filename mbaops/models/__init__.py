"""Whole networks, and the folders that they are saved in."""

from mbaops.models.config import ModelConfig, Preprocessing, config_of
from mbaops.models.folder import load, save
from mbaops.models.registry import MODEL_NAMES, create_model

__all__ = [
    "MODEL_NAMES",
    "ModelConfig",
    "Preprocessing",
    "config_of",
    "create_model",
    "load",
    "save",
]
