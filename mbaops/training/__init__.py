"""Training on Lightning. `config` loads no heavy library; `train` holds the entry points."""

from mbaops.lazy import submodules_of

__getattr__ = submodules_of(__name__)
