"""Runs the kernel of planted_bugs.cu. As a script, it runs the bug named, without torch."""

import ctypes
import sys

TILES, TILE = 3, 256


def outcome(library, bug):
    """The emulator's complaint, "wrong result" or "correct"."""
    # Of more than 512 bytes, so that Python takes them from malloc, which the sanitizer watches.
    values = (ctypes.c_float * (TILES * TILE))(*range(TILES * TILE))
    out, sums = type(values)(), (ctypes.c_float * TILE)()
    library.emulator_run_planted_bug.restype = ctypes.c_char_p
    if complaint := library.emulator_run_planted_bug(bug.encode(), values, out, sums, TILES):
        return complaint.decode()
    tiles = [values[start : start + TILE] for start in range(0, len(values), TILE)]
    right = out[:] == [value for tile in tiles for value in reversed(tile)]
    return "correct" if right and sums[:TILES] == list(map(sum, tiles)) else "wrong result"


if __name__ == "__main__":
    print(outcome(ctypes.CDLL(sys.argv[1]), sys.argv[2]))
