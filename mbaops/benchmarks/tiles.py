"""The tile choices of the CUDA launchers, which can be changed in a running process."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager


def tile_choices(library: ctypes.CDLL) -> dict[str, list[int]]:
    """The candidates of each choice, named ``<op>.<what>``. The first is the default."""
    library.mbaops_tile_choices.restype = ctypes.c_char_p
    lines = (line.split() for line in library.mbaops_tile_choices().decode().splitlines())
    return {name: [int(value) for value in values] for name, *values in lines}


@contextmanager
def chosen_tile(library: ctypes.CDLL, name: str, value: int) -> Iterator[None]:
    """Makes the launchers use one of a choice's candidates, and then the default again."""
    library.mbaops_choose_tile.restype = ctypes.c_bool
    if not library.mbaops_choose_tile(name.encode(), value):
        raise ValueError(f"{value} is not a candidate of the tile choice {name!r}")
    try:
        yield
    finally:
        library.mbaops_choose_tile(name.encode(), tile_choices(library)[name][0])
