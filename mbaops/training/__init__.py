"""Training on Lightning. `config` loads no heavy library; `train` holds the entry points."""
