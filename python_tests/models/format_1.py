"""Stand-ins for the weights in files of format 1, which mbaops 0.1.0 (commit f2b575c) wrote."""

import zlib

import numpy as np
import torch


def seeded(key, shape):
    """A tensor that depends on its name alone. NumPy never changes `RandomState`'s numbers."""
    if key.endswith("num_batches_tracked"):
        return torch.tensor(7)
    noise = np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape)
    if len(shape) > 1:
        return torch.from_numpy(noise * (6 / np.prod(shape[1:])) ** 0.5).float()
    is_scale = key.endswith(("weight", "running_var"))
    return torch.from_numpy(0.3 * noise + is_scale).float()


def seeded_weights(model):
    """test_stored_formats.py holds the names, shapes and order to those of format 1."""
    return {key: seeded(key, tensor.shape) for key, tensor in model.state_dict().items()}
