"""The fused forms of the modules. Each returns None where the module's definition has to run."""
