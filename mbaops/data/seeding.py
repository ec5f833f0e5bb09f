"""Making the user's Datasets and transforms repeat, whichever global generator they draw from."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_lock = threading.RLock()
_is_seeded = False


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds Python, NumPy and torch for a block, unless an outer block has, and restores them.

    One thread at a time is in such a block, so the user's code need not be thread-safe.
    """
    global _is_seeded
    with _lock:
        if _is_seeded:
            yield
            return
        before = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        _is_seeded = True
        try:
            yield
        finally:
            _is_seeded = False
            random.setstate(before[0])
            np.random.set_state(before[1])
            torch.set_rng_state(before[2])
