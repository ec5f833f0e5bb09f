from mbaops.selection import backend, cache, first_use
from mbaops.selection.choice import forget_decisions


def start_afresh():
    """Leaves the process as one that has not read the tuning cache, or met a GPU, yet."""
    for memory in (cache.loaded, first_use._warned, backend._architectures):
        memory.clear()
    forget_decisions()
